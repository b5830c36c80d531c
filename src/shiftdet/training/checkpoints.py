"""Checkpoints: all that a run needs to go on, on any number of workers."""

import logging
import time
import zipfile
from pathlib import Path
from typing import Any

import torch

from shiftdet.atomic import PARTIAL_SUFFIX, replacing
from shiftdet.settings import require
from shiftdet.training.step import Step
from shiftdet.training.stored import format_1_renaming

FORMAT_VERSION = 2
KEPT = 2  # so that a damaged newest one has another to fall back on
LONGEST_GAP_SECONDS, SHORTEST_GAP_SECONDS, SHORTEST_GAP_STEPS = 600, 30, 25


class CheckpointTimer:
    """Every tenth of the run, within the limits above."""

    def __init__(self, steps_done: int, total: int) -> None:
        self._gap_steps = max(total // 10, SHORTEST_GAP_STEPS)
        self.restart(steps_done)

    def restart(self, steps_done: int) -> None:
        self._step, self._time = steps_done, time.monotonic()

    def is_due(self, steps_done: int) -> bool:
        seconds = time.monotonic() - self._time
        enough_steps = steps_done - self._step >= self._gap_steps
        return seconds >= LONGEST_GAP_SECONDS or (enough_steps and seconds >= SHORTEST_GAP_SECONDS)


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted((run / "checkpoints").glob("step-*.pt"))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.removeprefix("step-"))


def newest_checkpoint(run: Path) -> Path | None:
    """The newest that is whole. torch.load does not verify the archive's checksums; this does."""
    for path in reversed(list_checkpoints(run)):
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is None:
                    return path
        except zipfile.BadZipFile, EOFError, NotImplementedError, ValueError:
            pass
        logging.getLogger(__name__).warning("Skipping the damaged checkpoint %s.", path)
    return None


def save_checkpoint(run: Path, step: Step, steps_done: int) -> None:
    state = step.optimizer.state
    path = run / "checkpoints" / f"step-{steps_done:09d}.pt"
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as file:
        checkpoint = {
            "format_version": FORMAT_VERSION,
            "step": steps_done,
            "model": step.model.state_dict(),
            # By name, so that a recipe with other terms can branch from it.
            "optimizer": {name: state[p] for name, p in step.parameters.items() if p in state},
        }
        torch.save(checkpoint, file)
    kept = [other for other in list_checkpoints(run) if other <= path][-KEPT:]
    for stale in (*list_checkpoints(run), *path.parent.glob(f".*{PARTIAL_SUFFIX}")):
        if stale not in kept:
            stale.unlink()


def restore(path: Path, step: Step, *, branching: bool = False) -> int:
    """Load a checkpoint and return its steps done. A branch may add or drop terms."""
    checkpoint: dict[str, Any] = torch.load(path, step.workers.device, weights_only=True)
    version = checkpoint["format_version"]
    is_known = version in (1, FORMAT_VERSION)
    require(is_known, f"{path} has checkpoint format {version}. Upgrade shiftdet.")
    if version == 1:
        names = format_1_renaming(checkpoint["model"], step.model)
        for part in ("model", "optimizer"):
            checkpoint[part] = {names[name]: value for name, value in checkpoint[part].items()}
    missing, unexpected = step.model.load_state_dict(checkpoint["model"], strict=False)
    wrong = [key for key in missing + unexpected if not (branching and key.startswith("terms."))]
    require(not wrong, f"{path} does not fit the recipe. These differ: {', '.join(wrong)}.")
    for name, state in checkpoint["optimizer"].items():
        if (parameter := step.parameters.get(name)) is not None:
            # A fused optimiser takes it for granted that its state is laid out as the parameter is.
            step.optimizer.state[parameter] = {
                key: torch.empty_like(parameter).copy_(value) if value.ndim else value
                for key, value in state.items()
            }
    return checkpoint["step"]
