"""Running a sweep's trials on Ray Tune."""

import math
import signal
import threading
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import ray
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from shiftdet.adaptation.catalogue import TERMS
from shiftdet.errors import ShiftdetError
from shiftdet.experiments.cluster import Capacity
from shiftdet.experiments.execution import RESTARTS, fit_here, fit_on_workers, ray_storage
from shiftdet.experiments.folders import MANIFEST
from shiftdet.experiments.process import environment_defaults, keeping_handler
from shiftdet.experiments.results import finish
from shiftdet.experiments.runs import Run
from shiftdet.experiments.terminal import points, progress, say, show_settings
from shiftdet.experiments.tracking import Mirror, Tracker
from shiftdet.experiments.trials import OBJECTIVE, Sweep, Trial, evaluations
from shiftdet.training.history import HistoryTail
from shiftdet.training.recipe import Recipe

MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # the run folders and MLflow hold all there is
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a failed trial reports its error and no score
    "RAY_AIR_NEW_OUTPUT": "0",  # the newer output prints even at verbose=0
}


def run_trials(
    sweep: Sweep, recipe: Recipe, workers: int, capacity: Capacity, tracker: Tracker
) -> None:
    """Run the pending trials, as many at a time as the cluster can grow to hold."""
    left = sweep.size - len(sweep.ended())
    concurrency = max(1, min(left, capacity.slots // workers))
    share = capacity.share(concurrency * workers)
    say(f"{left} of {sweep.size} trials to run, {concurrency} at a time.")
    # A trial of several workers only drives them. If it held a core, they might never start.
    reservation = dict(share) if workers == 1 else {"memory": 1e6}
    with (
        ray_storage(sweep.folder) as storage,
        environment_defaults(TUNE_ENVIRONMENT),
        keeping_handler(signal.SIGINT),
        ExitStack() as claims,
    ):
        dispatcher = _Dispatcher(sweep, workers, tracker, claims)
        tuner = tune.Tuner(
            tune.with_resources(
                lambda config: _run_trial(ray.get(config["run"]), workers, share),
                tune.PlacementGroupFactory([reservation]),
            ),
            tune_config=tune.TuneConfig(
                search_alg=dispatcher,
                scheduler=_asha(sweep, recipe) if sweep.space.early_stopping else None,
                num_samples=-1,
                max_concurrent_trials=concurrency,
                # Ending a driver's process is what frees its workers when it is stopped early.
                reuse_actors=workers == 1,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="tune",
                storage_path=storage,
                failure_config=tune.FailureConfig(max_failures=RESTARTS),
                verbose=0,
            ),
        )
        with progress(sweep.size, dispatcher.poll):
            tuner.fit()
    if len(sweep.ended()) < sweep.size:  # Tune answers Ctrl-C by stopping its trials and returning
        raise KeyboardInterrupt


def mirror_ended(sweep: Sweep, workers: int, tracker: Tracker) -> None:
    """Let MLflow catch up on trials that ended just before a kill, or during an outage."""
    for trial, result in sweep.ended():
        if (trial.folder / MANIFEST).exists():
            status = MLFLOW_STATUS[result.status]
            tracker.mirrors.append(Mirror(trial.folder, workers, tracker.root, status))


def _run_trial(run: Run, workers: int, share: Mapping[str, float]) -> None:
    """One worker trains in Tune's own reused process, which spares it Ray Train's start-up."""

    def report(rows: list[dict[str, Any]]) -> None:
        for row in rows:
            # The last score is left out: there is nothing to gain by stopping a trial then.
            if OBJECTIVE in row and row["step"] < run.recipe.total_steps:
                tune.report(_as_report(run.recipe, row["step"], row[OBJECTIVE]))

    try:
        if workers == 1 and not run.trained:
            fit_here(run, share, torch.device("cuda" if "GPU" in share else "cpu"), report)
        elif not run.trained:
            tail, training = HistoryTail(run.folder), _in_background(run, workers, share)
            while not wait([training], timeout=0.5).done:
                report(tail.read())
            training.result()
        # The report reopens the weights file, which may name a term from the user's script.
        TERMS.update({name: type(settings) for name, settings in run.recipe.terms.items()})
        finish(run)
    except Exception as error:  # not raised, or Tune would retry it as it does a lost process
        tune.report({"error": str(error) if isinstance(error, ShiftdetError) else repr(error)})


def _in_background(run: Run, workers: int, share: Mapping[str, float]) -> Future[None]:
    """On a daemon thread, which unlike an executor's does not hold up a trial that Tune stops."""
    training: Future[None] = Future()

    def train() -> None:
        try:
            fit_on_workers(run, workers, share)
            training.set_result(None)
        except BaseException as error:
            training.set_exception(error)

    threading.Thread(target=train, daemon=True).start()
    return training


def _as_report(recipe: Recipe, step: int, score: float) -> dict[str, float]:
    """ASHA's clock counts evaluations, so trials compare at the same share of their schedules."""
    return {"evaluation": step * recipe.evaluations // recipe.total_steps, "score": score}


def _asha(sweep: Sweep, recipe: Recipe) -> ASHAScheduler:
    """Stops the worse half of the trials at evaluations 1, 2, 4 and so on."""
    scheduler: Any = ASHAScheduler(  # replayed below with stand-ins for the trials
        "evaluation", "score", "max", max_t=recipe.evaluations, reduction_factor=2
    )
    for trial, _ in sweep.ended():  # on a resume, new trials must beat the earlier ones too
        earlier = SimpleNamespace(trial_id=trial.name)
        scheduler.on_trial_add(None, earlier)
        for step, score in evaluations(trial.folder):
            scheduler.on_trial_result(
                None, earlier, _as_report(sweep.prepare(trial).recipe, step, score)
            )
    return scheduler


@dataclass
class _Running:
    trial: Trial
    steps: int
    reference: ray.ObjectRef  # keeps the pickled run in Ray's object store
    claim: ExitStack
    mirror: Mirror
    tail: HistoryTail
    step: int = 0


class _Dispatcher(tune.search.Searcher):
    """Feeds Tune from the sweep's record. Tune's own snapshots lag, and would repeat trials."""

    def __init__(self, sweep: Sweep, workers: int, tracker: Tracker, claims: ExitStack) -> None:
        super().__init__(metric="score", mode="max")
        self.sweep, self.workers, self.tracker, self.claims = sweep, workers, tracker, claims
        self.pending = sweep.pending()
        self.running: dict[str, _Running] = {}

    def suggest(self, trial_id: str) -> Any:
        for trial in self.pending:
            claim = self.claims.enter_context(ExitStack())
            try:
                run = self.sweep.prepare(trial)
                claim.enter_context(run.claimed())
            except ShiftdetError as error:  # drawn values may be wrong only in combination
                self._end(trial, str(error))
                continue
            mirror = Mirror(run.folder, self.workers, self.tracker.root)
            self.tracker.mirrors.append(mirror)
            reference, tail = ray.put(run), HistoryTail(run.folder)
            self.running[trial_id] = _Running(
                trial, run.recipe.total_steps, reference, claim, mirror, tail
            )
            return {"run": reference}
        return self.FINISHED

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        running = self.running.pop(trial_id)
        lost = f"Its process died {RESTARTS + 1} times. It may have run out of memory."
        running.mirror.status = self._end(
            running.trial, lost if error else (result or {}).get("error")
        )
        running.claim.close()

    def _end(self, trial: Trial, error: str | None) -> str:
        result = self.sweep.end(trial, error)
        outcome = result.error or f"AP50 {points(result.score)}"
        say(f"{trial.name}  {show_settings(trial.settings)}  {result.status}: {outcome}")
        return MLFLOW_STATUS[result.status]

    def poll(self) -> tuple[float, str]:
        running, ended = list(self.running.values()), len(self.sweep.ended())
        for trial in running:
            trial.step = max([trial.step, *(row["step"] for row in trial.tail.read())])
        done = ended + math.fsum(trial.step / trial.steps for trial in running)
        return done, f"{ended} of {self.sweep.size} trials ended, {len(running)} running"

    # Tune pickles and saves its searcher, but the sweep's record is all the state there is.
    def __getstate__(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        pass
