"""The processes that share a run, and what they exchange."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from shiftdet.errors import ShiftdetError

# For a process that trains. They are read as it starts.
PROCESS_ENVIRONMENT = {
    # glibc returns every large block to the kernel, so each step would fault its tensors in afresh.
    # Only its first arena can hold blocks above 64 MB.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**36),
    # Scraps in its caches of small blocks would keep the large gaps around them from merging.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
    # oneDNN compiles a kernel for each shape, and scale jitter overflows its caches of 1,024.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "8192",
    "LRU_CACHE_CAPACITY": "8192",
    # An idle OpenMP thread spins for milliseconds, and on a busy machine starves the one it awaits.
    "GOMP_SPINCOUNT": "20000",
}


@dataclass(frozen=True)
class Workers:
    device: torch.device
    rank: int = 0
    size: int = 1
    host_group: Any = None  # gloo, so that agreeing on a flag never waits for a GPU
    cores: int | None = None  # the CPU cores that are this worker's, if a scheduler has said

    @classmethod
    def current(cls, device: torch.device | str | None = None, cores: int | None = None) -> Workers:
        """This process's place in torch's process group, or alone if there is none."""
        device = torch.device(device) if device else cls.default_device()
        if device.type == "cuda":
            require_supported_gpus([device])
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return cls(device, cores=cores)
        host_group = dist.new_group(backend="gloo")
        return cls(device, dist.get_rank(), dist.get_world_size(), host_group, cores)

    @staticmethod
    def default_device() -> torch.device:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def loader_threads(self) -> int:
        """On a CPU, loading competes with the step. A GPU can outrun several decoders."""
        if self.device.type == "cpu":
            return 1
        allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        return min(max(self.cores or allowed // torch.cuda.device_count(), 1), 8)

    def any(self, flags: list[bool]) -> list[bool]:
        """Each flag, true if it is true on any worker."""
        if self.size == 1:
            return flags
        votes = torch.tensor(flags, dtype=torch.uint8)
        dist.all_reduce(votes, dist.ReduceOp.MAX, group=self.host_group)
        return votes.bool().tolist()

    def gather[T](self, value: T) -> list[T]:
        """Every worker's `value`, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def agree_on_norms(self, model: torch.nn.Module) -> None:
        """Give every worker the first one's batch norm statistics. Each has seen other images."""
        for module in model.modules() if self.size > 1 else ():
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                for statistic in module.buffers():
                    dist.broadcast(statistic, src=0)

    def shard[T](self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def unshard[T](self, results: list[T]) -> list[T]:
        """The results of every worker's `shard`, in the order of the items."""
        shards = self.gather(results)
        return [shards[i % self.size][i // self.size] for i in range(sum(map(len, shards)))]


def require_supported_gpus(devices: Iterable[torch.device | int] | None = None) -> None:
    """Refuse a card for which this build of torch has no kernels. By default, check every card."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not built:  # no GPU, or not one of NVIDIA's
        return
    for device in range(torch.cuda.device_count()) if devices is None else devices:
        card = torch.cuda.get_device_capability(device)
        # A kernel runs on later cards of its own generation, and PTX ("compute") on any later one.
        if not any(
            (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0])
            for kind, major, minor in built
        ):
            build = "cu126" if card < (7, 5) else "cu130"
            raise ShiftdetError(
                f"torch {torch.__version__} cannot run on the {torch.cuda.get_device_name(device)} "
                f"(compute capability {card[0]}.{card[1]}). Install a build that can: "
                "pip install --force-reinstall torch torchvision "
                f"--index-url https://download.pytorch.org/whl/{build}. "
                "To use the CPU instead, set CUDA_VISIBLE_DEVICES to an empty value."
            )
