"""Running the training loop on a group of Ray Train workers."""

import signal
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import ray
import torch
from ray.train import (
    ControllerError,
    FailureConfig,
    RunConfig,
    ScalingConfig,
    UserCallback,
    WorkerGroupError,
)
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from shiftdet.errors import Diverged, ShiftdetError
from shiftdet.experiments.launch.ray_internals import KillsOnInterrupt
from shiftdet.experiments.launch.shipping import Parcel
from shiftdet.experiments.launch.worker import RESTARTS, cause_of_death, fit_here, ray_storage
from shiftdet.experiments.process import keeping_handler

if TYPE_CHECKING:
    from shiftdet.experiments.runs.run import Run


def fit_on_workers(run: Run, workers: int, resources: Mapping[str, float]) -> None:
    """Train data-parallel. When a worker or its node dies, a new group resumes from the folder."""
    private = ip_address(ray.util.get_node_ip_address()).is_loopback
    parcel = Parcel(run)

    def train() -> None:
        fit_here(parcel.open(), resources, get_device())

    with (
        ray_storage(run.folder) as storage,
        TemporaryDirectory(prefix="shiftdet-") as meeting_place,
        keeping_handler(signal.SIGINT),
    ):
        loopback = _LoopbackConfig("nccl" if "GPU" in resources else "gloo", folder=meeting_place)
        trainer = _Trainer(
            train,
            torch_config=loopback if private else None,
            scaling_config=ScalingConfig(
                num_workers=workers,
                use_gpu="GPU" in resources,
                resources_per_worker=dict(resources),
            ),
            run_config=RunConfig(
                name="train",
                storage_path=storage,
                failure_config=FailureConfig(max_failures=RESTARTS),
                callbacks=[_StopOnUserError()],  # type: ignore[list-item]  # typed as Train V1's
            ),
        )
        try:
            trainer.fit()
        except ControllerError as error:
            if isinstance(error.controller_failure, ShiftdetError):
                kind = Diverged if isinstance(error.controller_failure, Diverged) else ShiftdetError
                raise kind(str(error.controller_failure)) from None
            raise
        except WorkerGroupError as error:
            raise ShiftdetError(
                cause_of_death(next(iter(error.worker_failures.values())))
            ) from error


class _Trainer(KillsOnInterrupt, TorchTrainer):
    pass


class _StopOnUserError(UserCallback):
    """A restart cannot cure a user's mistake. An error raised here ends the run without one."""

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        for error in worker_exceptions.values():
            if isinstance(error, ShiftdetError):
                raise error


@dataclass
class _LoopbackConfig(TorchConfig):
    folder: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _LoopbackBackend


class _LoopbackBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    """Workers meet through a file. Torch's TCP store listens on every interface, and asks DNS."""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        file = Path(backend_config.folder, uuid.uuid4().hex)  # a new one for each restart
        worker_group.execute(_join_group, backend_config.backend, f"file://{file}")


def _join_group(backend: str, address: str) -> None:
    context = ray.train.get_context()
    torch.distributed.init_process_group(
        backend, address, world_size=context.get_world_size(), rank=context.get_world_rank()
    )
