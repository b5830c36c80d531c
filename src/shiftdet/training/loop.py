"""The training loop. It knows nothing of methods, Ray or MLflow."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from shiftdet.data.dataset import Domains
from shiftdet.errors import ShiftdetError
from shiftdet.training import checkpoints, history
from shiftdet.training.examiner import Examiner
from shiftdet.training.feed import Feed
from shiftdet.training.history import Row
from shiftdet.training.journal import Journal
from shiftdet.training.model import Model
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
    feed, classes = Feed(recipe, domains, workers), domains.source.classes
    step = Step(Model(recipe, len(classes)), workers)
    predictor = Predictor(step.model.result, recipe, classes, workers.device)
    first, earlier = _resume(step, folder, start)
    journal = Journal(recipe, feed, workers, earlier)
    examiner = Examiner(predictor, domains, folder, workers, earlier)
    del earlier
    timer = checkpoints.CheckpointTimer(first, recipe.total_steps)

    last, ready = until or recipe.total_steps, time.perf_counter()
    for number, batches in enumerate(feed.steps(range(first, last)), first):
        waited, done = time.perf_counter() - ready, number + 1
        step.survey(number, feed.survey)
        journal.add(number, step(number, batches), waited)
        is_due, saves = workers.any([journal.is_due(), timer.is_due(done)])
        saves |= done == last
        if is_due or saves or recipe.evaluates_after(done):
            rows = journal.flush()  # stops at a loss that is not finite, before anything is saved
            if recipe.evaluates_after(done):
                rows[-1] |= examiner.examine(done)
            if workers.is_first:
                history.append_history(folder, rows, durably=saves)
                if saves:
                    checkpoints.save_checkpoint(folder, step, done)
                    examiner.prune()
            if saves:
                timer.restart(done)
            if callback:
                callback(rows)
            journal.restart()
        ready = time.perf_counter()
    if last == recipe.total_steps:
        examiner.conclude()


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
