"""Running many runs, as many at a time as the cluster can grow to hold."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from shiftdet.errors import Diverged, ShiftdetError
from shiftdet.experiments.launch.cluster import Capacity
from shiftdet.experiments.launch.shipping import Parcel
from shiftdet.experiments.launch.trial import Outcome, run_trial
from shiftdet.experiments.launch.worker import RESTARTS, cause_of_death
from shiftdet.experiments.runs.run import Run
from shiftdet.experiments.terminal import progress, say
from shiftdet.experiments.tracking.tracker import MlflowLogger
from shiftdet.training.monitoring.history import HistoryTail, Row
from shiftdet.training.recipe import Recipe

if TYPE_CHECKING:
    from ray.tune.schedulers import TrialScheduler

# A generous guess at a run's memory on a card. A run that it fails gets a card to itself.
BYTES_FOR_A_RUN, BYTES_FOR_A_PIXEL = 2e9, 3e3


@dataclass(frozen=True)
class Queue:
    """Runs that are still to do, and whom to tell about them."""

    runs: Iterable[Run]  # each is drawn only when there is room for it
    left: int
    # Those that are done, too. This decides each run's cores, and so its rounding: a resumed
    # queue must give the same weights as an undisturbed one.
    planned: int
    logger: Callable[[Run], MlflowLogger]  # called as a run starts
    ended: Callable[[Run, ShiftdetError | None], None]  # with the error, if there was one
    objective: str = ""  # the history's key that a sweep ranks by, and a `scheduler` stops by
    deadline: float = math.inf  # on `time.monotonic`; runs are then stopped, and do not end


def run_queue(
    queue: Queue,
    folder: Path,
    workers: int,
    capacity: Capacity,
    scheduler: TrialScheduler | None = None,
) -> None:
    """Train each run on `workers` workers. One that fails does not stop the others.

    A sweep runs on Ray Tune. Other runs are plain tasks, whose processes serve the next queue too.
    """
    runs = iter(queue.runs)
    known = queue.runs if isinstance(queue.runs, Sequence) else list(itertools.islice(runs, 1))
    memory = max(map(_gpu_memory, known), default=math.inf)
    per_card = capacity.runs_per_card(queue.left, memory) if workers == 1 else 1

    def dispatch(dispatcher: _Dispatcher, per_card: int) -> None:
        slots = max(1, min(queue.planned, capacity.slots * per_card // workers))
        resources = capacity.resources(slots * workers, per_card)
        left = queue.left - dispatcher.ended
        slots = min(slots, left) or 1
        say(f"{left} of {queue.planned} runs to do, {slots} at a time.")
        trial = partial(run_trial, workers=workers, resources=resources)
        # A trial of several workers only drives them. If it held a core, they might never start.
        reservation = resources if workers == 1 else {}
        with progress(queue.left, dispatcher.poll):
            if queue.objective:
                from shiftdet.experiments.launch.tuning import run_on_tune  # seconds to import

                report = partial(_reports, objective=queue.objective)
                run_on_tune(dispatcher, trial, report, reservation, slots, folder, scheduler)
            else:
                _run_as_tasks(dispatcher, trial, reservation, slots)

    with ExitStack() as claims:
        pending = runs if known is queue.runs else itertools.chain(known, runs)
        dispatcher = _Dispatcher(queue, pending, claims, sharing=per_card > 1)
        dispatch(dispatcher, per_card)
        if dispatcher.crowded_out and dispatcher.seconds_left > 0:
            say("Some runs did not fit beside others. They go on with a card each.")
            dispatcher.pending, dispatcher.sharing = iter(dispatcher.crowded_out), False
            dispatch(dispatcher, 1)
        for running in dispatcher.running.values():  # at the deadline
            running.logger.status = "KILLED"


def as_report(recipe: Recipe, step: int, score: float) -> dict[str, float]:
    """A scheduler's clock counts evaluations, so runs compare at equal fractions of a run."""
    return {"evaluation": step * recipe.evaluations // recipe.total_steps, "score": score}


def _reports(recipe: Recipe, rows: list[Row], objective: str) -> list[dict[str, float]]:
    """The last score is left out: there is nothing to gain by stopping a trial then."""
    scored = (row for row in rows if objective in row and row["step"] < recipe.total_steps)
    return [as_report(recipe, row["step"], row[objective]) for row in scored]


def _gpu_memory(run: Run) -> float:
    batch, settings = run.recipe.batch, run.recipe.input
    images = sum(batch.images_of(role) for role in run.datasets if role != "val")
    largest = run.domains.source.sizes.max(axis=0).tolist()
    pixels = images * settings.training_pixels(*largest) * max(settings.jitter) ** 2
    return BYTES_FOR_A_RUN + BYTES_FOR_A_PIXEL * pixels


@dataclass
class _Running:
    run: Run
    claim: ExitStack
    logger: MlflowLogger
    tail: HistoryTail
    step: int = 0


class _Dispatcher:
    """Hands out the queue's runs, each with its folder claimed, and hears how they ended."""

    def __init__(
        self, queue: Queue, pending: Iterator[Run], claims: ExitStack, sharing: bool
    ) -> None:
        self.queue, self.pending, self.claims, self.sharing = queue, pending, claims, sharing
        self.running: dict[Parcel, _Running] = {}
        self.crowded_out: list[Run] = []
        self.loggers: dict[Path, MlflowLogger] = {}
        self.ended = 0

    @property
    def seconds_left(self) -> float:
        return self.queue.deadline - time.monotonic()

    def draw(self) -> Parcel | None:
        for run in self.pending:
            claim = self.claims.enter_context(ExitStack())
            try:
                claim.enter_context(run.claimed())
            except ShiftdetError as error:
                self._tell(run, error)
                continue
            logger = self.loggers.pop(run.folder, None) or self.queue.logger(run)
            parcel = Parcel(run)
            self.running[parcel] = _Running(run, claim, logger, HistoryTail(run.folder))
            return parcel
        return None

    def end(self, parcel: Parcel, outcome: Outcome) -> None:
        running = self.running.pop(parcel)
        run, message = running.run, outcome.get("error")
        with running.claim:
            if self.sharing and outcome.get("needs_room"):
                self.crowded_out.append(run)
                self.loggers[run.folder] = running.logger
                return
            if run.finished:
                running.logger.status, message = "FINISHED", None
            elif message or run.until is None:  # a run that pauses may go on
                running.logger.status = "FAILED" if message else "KILLED"
            kind = Diverged if outcome.get("diverged") else ShiftdetError
            self._tell(run, kind(message) if message else None)

    def died(self, parcel: Parcel, error: BaseException | None) -> None:
        self.end(parcel, {"error": cause_of_death(error), "needs_room": True})

    def _tell(self, run: Run, error: ShiftdetError | None) -> None:
        self.ended += 1
        self.queue.ended(run, error)

    def poll(self) -> tuple[float, str]:
        running = list(self.running.values())
        for trial in running:
            trial.step = max([trial.step, *(row["step"] for row in trial.tail.read())])
        begun = math.fsum(trial.step / trial.run.last_step for trial in running)
        caption = f"{self.ended} of {self.queue.left} ended, {len(running)} running"
        return self.ended + begun, caption


def _run_as_tasks(
    dispatcher: _Dispatcher,
    trial: Callable[[Parcel], Outcome],
    reservation: Mapping[str, float],
    slots: int,
) -> None:
    gpus = reservation.get("GPU", 0)
    task: Any = ray.remote(
        num_cpus=reservation.get("CPU", 0),
        num_gpus=gpus,
        max_calls=1 if gpus else 0,  # a process cannot move to another card
        max_retries=0,  # Ray's own would repeat for ever a task that runs out of memory
    )(lambda parcel: trial(parcel))
    started: dict[ray.ObjectRef, tuple[Parcel, int]] = {}  # with the number of its deaths
    try:
        while dispatcher.seconds_left > 0:
            while len(started) < slots and (parcel := dispatcher.draw()):
                started[task.remote(parcel)] = parcel, 0
            if not started:
                return
            for done in ray.wait(list(started), timeout=0.5)[0]:
                parcel, deaths = started.pop(done)
                try:
                    outcome = ray.get(done)
                except ray.exceptions.RayError as error:
                    if deaths < RESTARTS:
                        started[task.remote(parcel)] = parcel, deaths + 1
                    else:
                        dispatcher.died(parcel, error)
                else:
                    dispatcher.end(parcel, outcome)
    finally:
        for unfinished in started:
            ray.cancel(unfinished, force=True)
        if started:  # no worker may write to a folder after its claim has ended
            ray.wait(list(started), num_returns=len(started), timeout=30)
