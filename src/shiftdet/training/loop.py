"""The training loop. It knows nothing of methods, Ray or MLflow."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch

from shiftdet.atomic import replacing
from shiftdet.data.dataset import Dataset, Domains
from shiftdet.errors import ShiftdetError
from shiftdet.evaluation.metrics import Scores, score
from shiftdet.training import checkpoints, history, weights
from shiftdet.training.feed import Feed
from shiftdet.training.history import Row
from shiftdet.training.journal import Journal
from shiftdet.training.model import Model
from shiftdet.training.predictor import Predictor
from shiftdet.training.recipe import Recipe
from shiftdet.training.step import Step
from shiftdet.training.workers import Workers

SCORES_FILE = "scores.json"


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
    With `until`, training pauses after that step, with a checkpoint and weights but no scores.
    `callback` gets the history's new rows about once a second.
    """
    recipe.check_workers(workers.size)
    feed, classes = Feed(recipe, domains, workers), domains.source.classes
    step = Step(Model(recipe, len(classes)), workers)
    predictor = Predictor(step.model.result, recipe, classes, workers.device)
    first = _resume(step, folder, start)
    journal = Journal(recipe, feed, workers, history.read_history(folder))
    timer = checkpoints.CheckpointTimer(first, recipe.total_steps)

    last = until or recipe.total_steps
    scores, ready = None, time.perf_counter()
    for number, batches in enumerate(feed.steps(range(first, last)), first):
        waited, done = time.perf_counter() - ready, number + 1
        step.survey(number, feed.survey)
        journal.add(number, step(number, batches), waited)
        is_due, saves = workers.any([journal.is_due(), timer.is_due(done)])
        saves |= done == last
        if is_due or saves or recipe.evaluates_after(done):
            rows = journal.flush()  # stops at a loss that is not finite, before anything is saved
            if recipe.evaluates_after(done) and (
                scores := evaluate(predictor, domains.val, workers)
            ):
                rows[-1] |= {f"val/{name}": value for name, value in scores.summary().items()}
            if workers.is_first:
                history.append_history(folder, rows, durably=saves)
                if saves:
                    checkpoints.save_checkpoint(folder, step, done)
            if saves:
                timer.restart(done)
            if callback:
                callback(rows)
            journal.restart()
        ready = time.perf_counter()

    if workers.is_first:
        weights.save_weights(predictor, folder / weights.FILE_NAME)
    if last < recipe.total_steps:
        return
    scores = scores or evaluate(predictor, domains.val, workers)
    if workers.is_first:
        with replacing(folder / SCORES_FILE) as file:
            file.write(json.dumps(scores and asdict(scores)).encode())


def _resume(step: Step, folder: Path, start: Path | None) -> int:
    workers = step.workers
    own = workers.gather(checkpoints.newest_checkpoint(folder) if workers.is_first else None)[0]
    path = own or start
    done = checkpoints.restore(path, step, branching=own is None) if path else 0
    if workers.is_first:
        folder.mkdir(parents=True, exist_ok=True)
        history.rewind_history(folder, done)
    workers.gather(None)  # the others read the history only once it is rewound
    return done


def evaluate(predictor: Predictor, dataset: Dataset | None, workers: Workers) -> Scores | None:
    """Score `dataset` if it has labels. The workers share its images, each exactly once."""
    if dataset is None or not dataset.labelled:
        return None
    mine = range(workers.rank, len(dataset), workers.size)
    shares = workers.gather(list(predictor.predict(dataset, mine)))
    ordered = [shares[i % workers.size][i // workers.size] for i in range(len(dataset))]
    return workers.gather(score(dataset, ordered) if workers.is_first else None)[0]
