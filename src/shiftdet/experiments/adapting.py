"""`shiftdet adapt`: branch candidates from one burn-in, and keep the best without target labels."""

import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shiftdet.atomic import replacing
from shiftdet.errors import Diverged, ShiftdetError
from shiftdet.evaluation.metrics import Scores
from shiftdet.experiments import cluster
from shiftdet.experiments.candidates import CANDIDATES, load_candidates, stage_end
from shiftdet.experiments.folders import METRICS, claim, write_json
from shiftdet.experiments.results import RunResult, facts, introduce, read_result, samples
from shiftdet.experiments.runs import Run, read_data
from shiftdet.experiments.scheduling import Queue, run_queue
from shiftdet.experiments.terminal import say
from shiftdet.experiments.tracking import Mirror, Tracker, tracking
from shiftdet.report.choice import Choice, Entry
from shiftdet.report.comparison_page import ComparedRun, write_comparison
from shiftdet.settings import flatten, parse, require
from shiftdet.training import checkpoints, history, weights
from shiftdet.training.examiner import SCORES_FILE
from shiftdet.training.model import fetch_pretrained
from shiftdet.training.selection import SCORE, selected

FINALISTS = 2  # beside the fair source-only model
REACH = 3.0  # a candidate that is this far behind the leader after the second stage stops there


@dataclass(frozen=True)
class Adaptation(RunResult):
    choice: Choice
    baseline: Scores | None  # of the fair source-only model


def adapt(
    *,
    source: str | Path,
    target: str | Path,
    val: str | Path | None = None,
    out: str | Path,
    preset: str | None = None,
    steps: int | None = None,
    seed: int | None = None,
    workers: int = 1,
    candidates: Sequence[str | Path] = (),
    settings: Mapping[str, Any] | None = None,
) -> Adaptation:
    """Train the best detector for `target` into the run folder `out`. `val` is only reported.

    `candidates` are models or recipe files to try beside the usual ones. The same call resumes.
    """
    require(target is not None, "Name the images to adapt to with --target.")
    named = {key: value for key, value in (("steps", steps), ("seed", seed)) if value is not None}
    folder, capacity = Path(out).resolve(), cluster.capacity()
    models = [*dict.fromkeys([*candidates, *CANDIDATES])]
    fair, recipes = load_candidates(
        models, preset or capacity.default_preset, {**(settings or {}), **named}
    )
    fair.check_workers(workers)
    capacity.share(workers)
    base = Run(replace(fair, name="adapt"), read_data(fair, source, target, val), folder)
    if not base.finished:
        for recipe in recipes:
            fetch_pretrained(recipe)
    tried = {
        r.name: {key: r.to_dict()[key] for key in ("terms", "cagrad", *r.terms)} for r in recipes
    }
    with claim(folder, "adapt", base.identity | flatten(tried, "candidates.")):
        introduce(base)
        runs = [
            replace(base, recipe=r, folder=folder / "candidates" / r.name) for r in (*recipes, fair)
        ]
        with (
            nullcontext() if base.finished else cluster.connected(),
            tracking(Mirror(folder, workers)) as tracker,
        ):
            contest = _Contest(folder, runs, workers, capacity, tracker)
            if not base.finished:
                contest.hold()
                _finish(base, runs, contest.choice())
            choice = parse(Choice, json.loads((folder / METRICS).read_bytes())["choice"])
            contest.close(choice)
    return Adaptation(
        folder, read_result(folder).scores, choice, read_result(runs[-1].folder).scores
    )


class _Contest:
    """Successive halving, in step. Unlike ASHA's, its outcome does not depend on timing or on a
    kill, and the candidates' folders are all the state that it has."""

    def __init__(
        self,
        folder: Path,
        runs: list[Run],
        workers: int,
        capacity: cluster.Capacity,
        tracker: Tracker,
    ) -> None:
        """The last of `runs` is the fair source-only model."""
        self.folder, self.runs, self.fair = folder, runs, runs[-1]
        self.workers, self.capacity, self.tracker = workers, capacity, tracker
        self.burn_in = replace(
            self.fair, folder=folder / "burn_in", until=stage_end(self.fair.recipe, 1)
        )
        self.mirrors: dict[Path, Mirror] = {}
        self.errors: dict[Path, ShiftdetError] = {}

    def hold(self) -> None:
        say("Stage 1 of 3: the burn-in, on the source alone.")
        self._train([self.burn_in])
        self._mirror(self.burn_in).status = "FINISHED"
        start, middle = (
            checkpoints.newest_checkpoint(self.burn_in.folder),
            stage_end(self.fair.recipe, 2),
        )

        say("Stage 2 of 3: every candidate.")
        self._train([replace(run, start=start, until=middle) for run in self.runs])
        scored = [
            (self._rows(run)[0][SCORE], run) for run in self.runs if run.folder not in self.errors
        ]
        leader = max(score for score, _ in scored)
        ranked = sorted(
            (pair for pair in scored if pair[1] is not self.fair), key=lambda pair: -pair[0]
        )
        finalists = [run.folder for score, run in ranked[:FINALISTS] if score >= leader - REACH]

        say("Stage 3 of 3: the best candidates, and source-only.")
        self._train(
            [
                replace(run, start=start)
                for run in self.runs
                if run.folder in finalists or run is self.fair
            ]
        )

    def _train(self, runs: list[Run]) -> None:
        if pending := [run for run in runs if not _has_reached_its_end(run)]:
            queue = Queue(pending, len(pending), len(runs), self._mirror, self._ended)
            run_queue(queue, self.folder, self.workers, self.capacity)
        # A candidate that diverges has lost. One that met a full disk must get another go.
        for folder, error in self.errors.items():
            if not isinstance(error, Diverged) or folder in (self.burn_in.folder, self.fair.folder):
                raise ShiftdetError(f"{folder.name}: {error}")

    def _mirror(self, run: Run) -> Mirror:
        if run.folder not in self.mirrors:
            self.mirrors[run.folder] = self.tracker.follow(
                Mirror(run.folder, self.workers, self.tracker.root)
            )
        return self.mirrors[run.folder]

    def _ended(self, run: Run, error: ShiftdetError | None) -> None:
        if error:
            self.errors[run.folder] = error
        outcome = (
            f"failed: {error}" if error else f"label-free score {self._rows(run)[-1][SCORE]:.1f}"
        )
        say(f"{run.folder.name}  {outcome}")

    def _rows(self, run: Run) -> list[history.Row]:
        return [row for row in history.read_history(run.folder) if SCORE in row]

    def choice(self) -> Choice:
        entries = [self._entry(run) for run in reversed(self.runs)]  # a tie goes to source-only
        best = max(
            (entry for entry in entries if entry.status == "finished"), key=lambda e: e.score or 0
        )
        return Choice(chosen=best.name, entries=tuple(entries))

    def _entry(self, run: Run) -> Entry:
        entry = Entry(name=run.recipe.name, terms=tuple(run.recipe.terms), status="failed")
        if run.folder in self.errors:
            return replace(entry, error=str(self.errors[run.folder]))
        rows = self._rows(run)
        row = selected(rows) if run.recipe.label_free.use == "select" else rows[-1]
        return replace(
            entry,
            status="finished" if run.finished else "stopped",
            step=row["step"],
            midway=rows[0][SCORE],
            score=row[SCORE],
            restyled=row["target/restyled"],
            agreement=row["target/agreement"],
            map50=row.get("val/map50"),
        )

    def close(self, choice: Choice) -> None:
        """Give MLflow each run's last state, also for those that an earlier command ended."""
        states = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
        self._mirror(self.burn_in).status = "FINISHED"
        for run, entry in zip(reversed(self.runs), choice.entries, strict=True):
            self._mirror(run).status = states[entry.status]


def _has_reached_its_end(run: Run) -> bool:
    if run.finished or run.until is None:
        return run.finished
    newest = checkpoints.newest_checkpoint(run.folder)
    return newest is not None and checkpoints.step_of(newest) >= run.until


def _finish(base: Run, runs: list[Run], choice: Choice) -> None:
    """Make the folder an ordinary run folder of the chosen model. metrics.json comes last."""
    (chosen,), fair = [run for run in runs if run.recipe.name == choice.chosen], runs[-1]
    for name in ("recipe.yaml", weights.FILE_NAME, SCORES_FILE):
        with (chosen.folder / name).open("rb") as original, replacing(base.folder / name) as copy:
            shutil.copyfileobj(original, copy)
    burn_in = history.read_history(base.folder / "burn_in")
    compared = [
        ComparedRun(
            run.recipe.name,
            read_result(run.folder).scores,
            burn_in + history.read_history(run.folder),
            samples(run),
        )
        for run in ([fair] if chosen is fair else [fair, chosen])
    ]
    history.write_history(base.folder, compared[-1].history)
    write_comparison(
        base.folder,
        title="Adapting to the target",
        runs=compared,
        notes=base.domains.notes,
        choice=choice,
        facts=facts(chosen),
    )
    metrics = json.loads((chosen.folder / METRICS).read_bytes())
    write_json(base.folder / METRICS, metrics | {"used_target_labels": False, "choice": choice})
