"""What Ray Train's workers and a queue's trials share: the loop, and the rules for a restart."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from shiftdet.errors import ShiftdetError
from shiftdet.experiments.runs.folders import MANIFEST

if TYPE_CHECKING:
    from shiftdet.experiments.runs.run import Run

RESTARTS = 3


def fit_here(
    run: Run,
    resources: Mapping[str, float],
    device: torch.device,
    callback: Callable[[list[dict[str, Any]]], None] | None = None,
) -> None:
    """Train in a process for which Ray has reserved `resources`, from the newest checkpoint on."""
    # Ray Train's controller imports this module too, and should not wait for the model code.
    from shiftdet.training.loop import fit
    from shiftdet.training.workers import Workers

    if not (run.folder / MANIFEST).exists():
        raise ShiftdetError(f"A worker cannot see {run.folder}. Put --out on shared storage.")
    torch.set_num_threads(cores := max(1, int(resources["CPU"])))
    workers = Workers.current(device, cores)
    fit(
        run.recipe,
        run.domains,
        run.folder,
        workers,
        start=run.start,
        until=run.until,
        callback=callback,
    )


def cause_of_death(error: BaseException | None) -> str:
    """The message for a run whose last restart failed too."""
    cause = getattr(error, "cause", None) or error  # Ray wraps what a worker raised
    text = " ".join(f"{type(cause).__name__}: {cause}".split())
    return (
        f"Its workers failed {RESTARTS + 1} times. If they ran out of memory, lower "
        f"'batch.images' or --workers. The last failure: {text:.1000}"
    )


@contextmanager
def ray_storage(folder: Path) -> Iterator[str]:
    """An empty place for Ray's own records, so that it never resumes from them."""
    storage = folder / ".ray"
    shutil.rmtree(storage, ignore_errors=True)
    try:
        yield str(storage)
    finally:
        shutil.rmtree(storage, ignore_errors=True)
