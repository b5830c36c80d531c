"""The training loop. It knows nothing of methods, Ray or MLflow."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from shiftdet.data.dataset import Domains
from shiftdet.errors import ShiftdetError
from shiftdet.training import checkpoints
from shiftdet.training.loader import Loader
from shiftdet.training.model import Model
from shiftdet.training.monitoring import history
from shiftdet.training.monitoring.evaluator import Evaluator
from shiftdet.training.monitoring.history import Row
from shiftdet.training.monitoring.logger import MetricLogger
from shiftdet.training.predictor import Predictor
from shiftdet.training.recipe import Recipe
from shiftdet.training.step import Step
from shiftdet.training.workers import Workers


@contextmanager
def _explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ShiftdetError(
            "The device is out of memory. Lower 'batch.images', and raise 'batch.micro_batches' "
            "to keep the batch's size. If that is not enough, lower 'input.size'. "
            "A changed recipe needs a new --out."
        ) from error


@_explaining_memory_errors()
def fit(
    recipe: Recipe,
    domains: Domains,
    folder: Path,
    workers: Workers,
    *,
    start: Path | None = None,
    until: int | None = None,
    callback: Callable[[list[Row]], None] | None = None,
) -> None:
    """Train into `folder`, from its newest checkpoint, else from `start`, else from scratch.

    Every worker calls this. The first writes the history, checkpoints, weights and scores.
    With `until`, training pauses after that step, with a checkpoint but no weights file.
    `callback` gets the history's new rows about once a second.
    """
    recipe.check_workers(workers.size)
    loader, classes = Loader(recipe, domains, workers), domains.source.classes
    step = Step(Model(recipe, classes), workers)
    predictor = Predictor(step.model.result, recipe, classes, workers.device)
    first, earlier = _resume(step, folder, start)
    logger = MetricLogger(recipe, loader, workers, earlier)
    evaluator = Evaluator(predictor, domains, folder, workers, earlier)
    del earlier
    timer = checkpoints.CheckpointTimer(first, recipe.total_steps)

    last, ready = until or recipe.total_steps, time.perf_counter()
    loaded = loader.steps_with_pseudo_labels(range(first, last), step.model, predictor)
    for number, batches in enumerate(loaded, first):
        waited, done = time.perf_counter() - ready, number + 1
        step.survey(number, loader.survey)
        logger.add(number, step(number, batches), waited)
        is_due, saves = workers.any([logger.is_due(), timer.is_due(done)])
        saves |= done == last
        # A run pauses to be compared with others, which needs its score.
        is_compared = done == until and recipe.label_free.use != "never"
        evaluates = is_compared or recipe.evaluates_after(done)
        if is_due or saves or evaluates:
            rows = logger.flush()  # stops at a loss that is not finite, before anything is saved
            if evaluates:
                rows[-1] |= evaluator.evaluate(done)
            if is_compared:
                evaluator.pause(done)
            if workers.is_first:
                history.append_history(folder, rows, durably=saves)
                if saves:
                    checkpoints.save_checkpoint(folder, step, done)
                    evaluator.prune()
            if saves:
                timer.restart(done)
            if callback:
                callback(rows)
            logger.restart()
        ready = time.perf_counter()
    if last == recipe.total_steps:
        evaluator.conclude()


def _resume(step: Step, folder: Path, start: Path | None) -> tuple[int, list[Row]]:
    """The steps that are done, and their history."""
    workers = step.workers
    own = workers.gather(checkpoints.newest_checkpoint(folder) if workers.is_first else None)[0]
    path = own or start
    done, rows = checkpoints.restore(path, step, branching=own is None) if path else 0, []
    if workers.is_first:
        folder.mkdir(parents=True, exist_ok=True)
        rows = history.rewind_history(folder, done)
    return done, workers.gather(rows)[0]
