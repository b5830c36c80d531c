"""Joining a Ray cluster, or starting a private one, and dividing it among workers."""

import logging
import math
import os
import re
import secrets
import signal
import site
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ray
import torch
import yaml

from shiftdet.errors import ShiftdetError
from shiftdet.experiments.launch import ray_internals
from shiftdet.experiments.process import environment, environment_defaults, keeping_handler
from shiftdet.experiments.terminal import SECONDS_BETWEEN_LOG_LINES, say
from shiftdet.training.workers import PROCESS_ENVIRONMENT, require_supported_gpus

LAUNCH_FILE = "ray_bootstrap_config.yaml"
JOINING_SECONDS = 900  # after `ray up`; a machine that is missing then is taken to be down
WORKER_ENVIRONMENT = {**PROCESS_ENVIRONMENT, "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5"}
MOST_RUNS_ON_A_CARD = 4
CORES_FOR_A_RUN = 2  # on a card: one for the step, and one for loading


@contextmanager
def connected() -> Iterator[None]:
    """Use the caller's Ray, else the cluster at RAY_ADDRESS, else a private one on this machine."""
    if ray.is_initialized():
        yield
        return
    with (
        # Ray sets the second, which would outlive it. Empty means Python's own debugger.
        environment_defaults({"RAY_USAGE_STATS_ENABLED": "0", "PYTHONBREAKPOINT": ""}),
        _private_ray() if is_private() else _joined_ray(),
    ):
        yield


def adopt_running_cluster() -> None:
    """Point RAY_ADDRESS at the cluster that runs on this machine; `ray submit` does not set it."""
    if address := ray_internals.running_address():
        os.environ.setdefault("RAY_ADDRESS", address)


def is_private() -> bool:
    """Whether `connected` would start a Ray of our own."""
    return os.environ.get("RAY_ADDRESS", "") in ("", "local") and not ray.is_initialized()


def _init(variables: Mapping[str, str], **options: Any) -> None:
    with ray_internals.own_python_environment(), keeping_handler(signal.SIGTERM):
        ray.init(
            runtime_env={"env_vars": {**WORKER_ENVIRONMENT, **variables}},
            log_to_driver=False,
            logging_level=logging.CRITICAL,
            **options,
        )


@contextmanager
def _joined_ray() -> Iterator[None]:
    try:
        if head := re.fullmatch(r"([\w.-]+):(\d+)", os.environ["RAY_ADDRESS"]):
            # Ray would go on knocking for minutes, without a word.
            socket.create_connection((head[1], int(head[2])), timeout=10).close()
        _init({})
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise ShiftdetError(
            f"Cannot join the Ray cluster at RAY_ADDRESS={os.environ['RAY_ADDRESS']}: {error}\n"
            "Start it, or unset RAY_ADDRESS to run on this machine."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private_ray() -> Iterator[None]:
    """A Ray on loopback that contacts no other host and leaves the home folder alone."""
    loopback = socket.if_indextoname(1)
    for_workers = {
        "HOME": str(Path.home()),
        "HF_HUB_OFFLINE": "1",  # the driver has fetched the initial weights
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one process fewer to start
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    with tempfile.TemporaryDirectory(prefix="shiftdet-") as home:
        # Unless it finds this file at home, Ray asks the cloud metadata services where it runs.
        Path(home, LAUNCH_FILE).write_text("{}")
        for_services = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),  # keeps `pip install --user` packages importable
            "RAY_AUTH_TOKEN": secrets.token_hex(32),  # in place of a token file at home
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on Linux too
            "RAY_worker_niceness": "0",  # at Ray's 15, any other busy process starves the training
        }
        try:
            with environment(for_services), ray_internals.loopback_only():
                ray_internals.forget_token()
                _init(for_workers, address="local", include_dashboard=False, num_cpus=_cores())
            yield
        finally:
            # Ray's threads abort the process if they wake during shutdown and find no token.
            with environment({"RAY_AUTH_TOKEN": for_services["RAY_AUTH_TOKEN"]}):
                ray.shutdown(wait_for_processes=True)
                ray_internals.forget_token()


def _cores() -> int:
    """The cores that this process may use. Ray heeds a container's quota but not CPU affinity."""
    quota = max(1, ray_internals.cpu_quota())
    return min(quota, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else quota


def _this_machine() -> Nodes:
    if torch.cuda.is_available():
        require_supported_gpus()
        cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
        return Nodes(_cores(), len(cards), gpu_memory=min(card.total_memory for card in cards))
    if torch.cuda.device_count():  # it counts cards whose driver is too old, too
        raise ShiftdetError(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it. Update the "
            "NVIDIA driver, or install a torch for its CUDA version. To train on the CPU, set "
            "CUDA_VISIBLE_DEVICES to nothing."
        )
    return Nodes(_cores(), 0)


class Nodes(NamedTuple):
    """Some identical machines."""

    cpus: int
    gpus: int
    machines: int = 1
    gpu_memory: int = 0  # bytes on each card, where that is known


@dataclass(frozen=True)
class Capacity:
    """The machines that a cluster has, or can scale up to."""

    nodes: tuple[Nodes, ...]

    @property
    def gpus(self) -> int:
        return sum(node.gpus * node.machines for node in self.nodes)

    @property
    def slots(self) -> int:
        """How many workers can run at once: one a GPU, or without GPUs one a core."""
        return self.gpus or sum(node.cpus * node.machines for node in self.nodes)

    @property
    def default_preset(self) -> str:
        return "full" if self.gpus else "small"

    def workers_for(self, micro_batches: int, runs: int = 1) -> int:
        """Each run's part of the cards, without any that would not make its step shorter."""
        turns = math.ceil(micro_batches / max(1, self.gpus // runs))
        return math.ceil(micro_batches / turns)

    def runs_per_card(self, runs: int, memory: float) -> int:
        """As few as let `runs` go at once, as far as the cores and their `memory` allow."""
        limits = [
            min(node.gpu_memory // memory, node.cpus // node.gpus // CORES_FOR_A_RUN)
            for node in self.nodes
            if node.gpus
        ]
        if not limits:
            return 1
        return max(1, int(min(math.ceil(runs / self.gpus), MOST_RUNS_ON_A_CARD, *limits)))

    def resources(self, workers: int, per_card: int = 1) -> dict[str, float]:
        """The most that each of `workers` can reserve while all of them still fit."""
        if self.gpus:
            if workers > self.gpus * per_card:
                raise ShiftdetError(
                    f"{workers} workers need a GPU each, and the number of GPUs is {self.gpus}. "
                    "Lower --workers."
                )
            cores = min(node.cpus // node.gpus for node in self.nodes if node.gpus)
            # Rounded down to the four decimals in which Ray counts.
            return {"GPU": 10_000 // per_card / 10_000, "CPU": cores // per_card}
        if not self.slots:
            raise ShiftdetError("The Ray cluster offers no CPU or GPU. Add a worker node to it.")
        cpus: float = max(node.cpus for node in self.nodes)
        while sum(node.cpus // cpus * node.machines for node in self.nodes) < workers:
            cpus = cpus - 1 if cpus > 1 else cpus / 2  # past one worker a core, they share cores
        return {"CPU": cpus}


def capacity(wait: bool = True) -> Capacity:
    """What `connected` will offer, found without starting a Ray.

    A command that will train nothing need not `wait` for the machines of a new cluster.
    """
    if is_private():
        return Capacity((_this_machine(),))
    # `ray up` leaves the cluster file on the head. Ray has no call that tells how far it can scale.
    launched = Path.home() / LAUNCH_FILE
    joined = os.environ.get("RAY_ADDRESS", "") not in ("", "local")
    config = yaml.safe_load(launched.read_bytes()) if joined and launched.exists() else {}
    with connected():
        if wait and config:
            _await_machines(config, deadline=launched.stat().st_mtime + JOINING_SECONDS)
        missing = _missing_machines(config)
        live = tuple(_nodes(node["Resources"], 1) for node in _live_nodes())
    most = config.get("max_workers", 0)
    scaled = tuple(
        _nodes(kind.get("resources", {}), min(kind.get("max_workers", most), most))
        for kind in config.get("available_node_types", {}).values()
    )
    scaled = tuple(nodes for nodes in scaled if nodes.machines)
    found = max(Capacity(live), Capacity(scaled), key=lambda size: (size.gpus, size.slots))
    if missing and wait and not found.gpus:
        raise ShiftdetError(
            f"The cluster lacks {missing}, and no machine that has joined has a GPU. "
            "`ray monitor` with the cluster file shows why. Start what is missing. To train on "
            "the CPUs that are there, take it out of the cluster file and run `ray up` again."
        )
    if missing:
        say(f"The cluster lacks {missing}. Going on with the machines that have joined.")
    return found


def _live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _missing_machines(config: Mapping[str, Any]) -> str:
    """Those that the cluster file promises and that have not joined, in words."""
    nodes, listed = _live_nodes(), config.get("provider", {}).get("worker_ips", ())
    kinds = config.get("available_node_types", {}).values()
    count = 1 + (len(listed) or sum(kind.get("min_workers", 0) for kind in kinds)) - len(nodes)
    if count <= 0:
        return ""
    present = {node[key] for node in nodes for key in ("NodeManagerAddress", "NodeManagerHostname")}
    absent = [name for name in listed if not {name, _address_of(name)} & present]
    return f"{count} of its workers" + (f" (not seen: {', '.join(absent)})" if absent else "")


def _address_of(machine: str) -> str:
    with suppress(OSError):
        return socket.gethostbyname(machine)
    return machine


def _await_machines(config: Mapping[str, Any], deadline: float) -> None:
    """`ray up` returns before the workers have joined, and they may hold all the GPUs."""
    said_at = -math.inf
    while time.time() < deadline and (missing := _missing_machines(config)):
        if time.time() - said_at >= SECONDS_BETWEEN_LOG_LINES:
            said_at = time.time()
            minutes = math.ceil((deadline - said_at) / 60)
            say(f"The cluster lacks {missing}. Waiting up to {minutes} more minutes.")
        time.sleep(1)


def _nodes(resources: Mapping[str, float], machines: int) -> Nodes:
    return Nodes(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), machines)
