"""The three stages in which `adapt` trains its candidates, and its choice among them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from shiftdet.commands.adapt.candidates import Stages
from shiftdet.commands.adapt.sizing import choose_sizing
from shiftdet.data.dataset import Dataset
from shiftdet.errors import Diverged, ShiftdetError
from shiftdet.evaluation.metrics import score
from shiftdet.experiments.launch import cluster
from shiftdet.experiments.launch.scheduling import Queue, run_queue
from shiftdet.experiments.runs.run import Run
from shiftdet.experiments.terminal import say
from shiftdet.experiments.tracking.tracker import MLFLOW_STATUS, MlflowLogger, Tracker
from shiftdet.report.choice import Choice, Entry
from shiftdet.training import checkpoints
from shiftdet.training.monitoring import history
from shiftdet.training.monitoring.selection import MARGIN, PAUSED_WEIGHTS, SCORE, selected
from shiftdet.training.predictor import Predictor
from shiftdet.training.recipe import Recipe
from shiftdet.training.weights import load_predictor

LAST_STAGE = "last_stage"  # its folder, if its recipe or its data is not the trial's
FINALISTS = 2  # beside the fair source-only model, where the stages let several finish
REACH = 3.0  # a candidate that is this far behind the leader after the trial stops there
COLLAPSE = 5.0  # self-training that loses this much of the label-free score is thrown away
LEAST_LABELLED, HELD_OUT_EVERY = 20, 4  # images, from which every fourth is held out of the trial

Outcome = tuple[Choice, dict[str, Run]]  # with the last run of each candidate that went on


class ModelSelection:
    """Successive halving, in step. Unlike ASHA's, its outcome does not depend on timing or on a
    kill, and the candidates' folders are all the state that it has."""

    def __init__(
        self,
        base: Run,
        recipes: list[Recipe],
        sequels: Mapping[str, Recipe],
        stages: Stages,
        workers: int | None,
        capacity: cluster.Capacity,
        tracker: Tracker,
    ) -> None:
        """The first of `recipes` is the fair source-only model. `sequels` continue them."""
        self.base, self.recipes, self.sequels, self.stages = base, recipes, sequels, stages
        self.workers, self.capacity, self.tracker = workers, capacity, tracker
        self.fair = recipes[0].name
        self.trained_on, self.held_out = hold_out(base.domains.labelled)
        self.loggers: dict[Path, MlflowLogger] = {}
        self.errors: dict[str, ShiftdetError] = {}

    def run(self) -> tuple[Choice, dict[str, list[Run]]]:
        """The choice, and each candidate's runs from the burn-in to its last."""
        folder, (branching, midway) = self.base.folder, self.stages.ends(self.base.recipe)
        domains = replace(self.base.domains, labelled=self.trained_on)

        say("Stage 1 of 3: the burn-in, without adapting.")
        scored = domains if self.stages.finishes_fair else replace(domains, val=None)
        burn_in = Run(self.recipes[0], scored, folder / "burn_in", until=branching)
        self._train([burn_in])
        self._logger(burn_in).status = "FINISHED"

        say("Stage 2 of 3: a trial of every candidate.")
        start = checkpoints.newest_checkpoint(burn_in.folder)
        trials = {
            recipe.name: Run(recipe, domains, folder / "candidates" / recipe.name, start, midway)
            for recipe in self._after(burn_in)
        }
        self._train(sorted(trials.values(), key=lambda run: run.recipe.name == self.fair))
        entries = {name: self._tried(run) for name, run in trials.items()}

        finish = self._finish_several if self.stages.finishes_fair else self._finish_winner
        choice, finals = finish(trials, entries)
        for name, trial in trials.items():
            status = "finished" if name == choice.trial_winner else entries[name].status
            self._logger(trial).status = MLFLOW_STATUS[status]
        chains = {name: [burn_in, trial] for name, trial in trials.items()}
        chains |= {run.recipe.name: [*chains[name], run] for name, run in finals.items()}
        return replace(choice, entries=tuple(entries.values())), chains

    def _finish_winner(self, trials: dict[str, Run], entries: dict[str, Entry]) -> Outcome:
        """As its sequel. If that fails, then as itself; and if that does, the next best goes on."""
        while True:
            choice = self._choose_midway(entries)
            winner, sequel = choice.chosen, self.sequels.get(choice.chosen)
            sequel = None if sequel and sequel.name in self.errors else sequel
            final = self._continued(trials[winner], sequel)
            self._train_to_the_end([final], entries)
            name, before = final.recipe.name, entries[winner].midway or 0
            if sequel and (after := entries[name].score) is not None and after < before - COLLAPSE:
                error = Diverged(f"Its label-free score fell from {before:.1f} to {after:.1f}.")
                self._ended(final, error)
                self._logger(final).status = "FAILED"
                entries[name] = replace(entries[name], status="failed", error=str(error))
            if name not in self.errors:
                return replace(choice, chosen=name, trial_winner=winner), {winner: final}

    def _finish_several(self, trials: dict[str, Run], entries: dict[str, Entry]) -> Outcome:
        """The source-only model and the near-best, unless held-out labels have decided."""
        finals: dict[str, Run] = {}
        while True:
            choice = self._choose_midway(entries)
            names = [choice.chosen] if self.held_out else _near_the_leader(entries, self.fair)
            runs = {name: self._continued(trials[name]) for name in (*names, self.fair)}
            self._train_to_the_end([*runs.values()], entries)
            finals |= runs
            if not self.held_out:
                scores = {n: e.score or 0 for n, e in entries.items() if e.status == "finished"}
                return replace(choice, chosen=self._simplest(scores, MARGIN), basis="score"), finals
            if choice.chosen not in self.errors:
                return choice, finals

    def _train_to_the_end(self, runs: list[Run], entries: dict[str, Entry]) -> None:
        say(f"Stage 3 of 3: {', '.join(run.recipe.name for run in runs)}, to the end.")
        self._train(runs)
        for run in runs:
            name = run.recipe.name
            entries[name] = self._finished(entries.get(name) or _new_entry(run), run)

    def _after(self, burn_in: Run) -> list[Recipe]:
        """One measurement for all: a model that made its own would pick the test that suits it."""
        row, fair, domains = _scored_rows(burn_in)[-1], self.recipes[0], burn_in.domains
        sizing, scoring = fair.input, fair.label_free
        if self.stages.tries_sizing and domains.target:
            sizing = choose_sizing(_predictor(burn_in), domains.source, domains.target)
        if sizing == fair.input:
            classes = int(row.get("target/classes", 0))
            scoring = replace(scoring, scale=row["target/scale"], classes=classes)
        else:
            kind = "by the source's factor" if sizing.scale else "to the source's short side"
            say(f"The model finds more in the target's images when they are resized {kind}.")
        return [replace(recipe, input=sizing, label_free=scoring) for recipe in self.recipes]

    def _continued(self, trial: Run, sequel: Recipe | None = None) -> Run:
        if not (self.held_out or self.sequels):  # a sequel needs the trial's checkpoint to stay
            return replace(trial, until=None)
        recipe, start = trial.recipe, checkpoints.newest_checkpoint(trial.folder)
        if sequel:
            recipe = replace(recipe, name=sequel.name, terms=sequel.terms)
        return Run(recipe, self.base.domains, self.base.folder / LAST_STAGE / recipe.name, start)

    def _train(self, runs: list[Run]) -> None:
        for run in runs:
            if run.folder.exists():
                with run.claimed():  # sets aside the scores that an earlier --val gave
                    pass
        if pending := [run for run in runs if not _has_reached_its_end(run)]:
            queue = Queue(pending, len(pending), len(runs), self._logger, self._ended)
            most = runs[0].recipe.micro_batches
            workers = min(self.workers or self.capacity.workers_for(most, len(runs)), most)
            run_queue(queue, self.base.folder, workers, self.capacity)
        # A candidate that diverges has lost. One that met a full disk must get another go.
        for name, error in self.errors.items():
            if not isinstance(error, Diverged) or name == self.fair:
                raise ShiftdetError(f"{name}: {error}")

    def _logger(self, run: Run) -> MlflowLogger:
        if run.folder not in self.loggers:
            logger = MlflowLogger(run.folder, self.workers or 1, self.tracker.root)
            self.loggers[run.folder] = self.tracker.follow(logger)
        return self.loggers[run.folder]

    def _ended(self, run: Run, error: ShiftdetError | None) -> None:
        if error:
            self.errors[run.recipe.name] = error
            say(f"{run.folder.name}  failed: {error}")
        else:
            say(f"{run.folder.name}  label-free score {_scored_rows(run)[-1][SCORE]:.1f}")

    def _tried(self, trial: Run) -> Entry:
        entry = _new_entry(trial)
        if error := self.errors.get(entry.name):
            return replace(entry, status="failed", error=str(error))
        row = _scored_rows(trial)[0]
        entry = replace(_with_row(entry, row), midway=row[SCORE], midway_map50=row.get("val/map50"))
        if self.held_out:
            found = list(_predictor(trial).predict(self.held_out))
            entry = replace(entry, held_out=score(self.held_out, found).map50)
        return entry

    def _finished(self, entry: Entry, run: Run) -> Entry:
        if error := self.errors.get(entry.name):
            return replace(entry, status="failed", error=str(error))
        rows = _scored_rows(run)
        row = selected(rows) if run.recipe.label_free.use == "select" else rows[-1]
        return replace(_with_row(entry, row), status="finished")

    def _choose_midway(self, entries: Mapping[str, Entry]) -> Choice:
        """Held-out labels overrule the label-free score, where their verdict is beyond noise."""
        scores = {name: e.midway or 0 for name, e in entries.items() if e.status != "failed"}
        step = self.stages.ends(self.base.recipe)[1]
        choice = Choice(chosen=self._simplest(scores, MARGIN), basis="midway", midway_step=step)
        if not self.held_out:
            return choice
        choice = replace(choice, held_out_images=len(self.held_out))
        noise = 50 / np.sqrt((~self.held_out.all_objects.crowd).sum())  # of a fraction, at worst
        on_labels = {name: entries[name].held_out or 0 for name in scores}
        if on_labels[choice.chosen] >= max(on_labels.values()) - noise:
            return choice
        return replace(choice, chosen=self._simplest(on_labels, noise), basis="held_out")

    def _simplest(self, scores: Mapping[str, float], noise: float) -> str:
        terms = {recipe.name: len(recipe.terms) for recipe in self.recipes}
        return simplest_near_the_best(scores, terms, noise)


def simplest_near_the_best(
    scores: Mapping[str, float], terms: Mapping[str, int], noise: float
) -> str:
    near = (name for name, value in scores.items() if value >= max(scores.values()) - noise)
    return min(near, key=lambda name: (terms[name], -scores[name]))


def hold_out(labelled: Dataset | None) -> tuple[Dataset | None, Dataset | None]:
    """The labelled target images that the candidates learn from, and those that judge them."""
    if labelled is None or len(labelled) < LEAST_LABELLED:
        return labelled, None
    is_held = np.arange(len(labelled)) % HELD_OUT_EVERY == 0
    kept, held = (replace(labelled, table=labelled.table.filter(m)) for m in (~is_held, is_held))
    return (labelled, None) if held.all_objects.crowd.all() else (kept, held)


def _near_the_leader(entries: Mapping[str, Entry], fair: str) -> list[str]:
    scores = {name: entry.midway for name, entry in entries.items() if entry.midway is not None}
    near = [n for n in scores if n != fair and scores[n] >= max(scores.values()) - REACH]
    return sorted(near, key=lambda name: -scores[name])[:FINALISTS]


def _new_entry(run: Run) -> Entry:
    return Entry(name=run.recipe.name, terms=tuple(run.recipe.terms), status="stopped")


def _with_row(entry: Entry, row: history.Row) -> Entry:
    return replace(
        entry,
        step=row["step"],
        score=row[SCORE],
        restyled=row["target/restyled"],
        agreement=row["target/agreement"],
        map50=row.get("val/map50"),
    )


def _scored_rows(run: Run) -> list[history.Row]:
    return [row for row in history.read_history(run.folder) if SCORE in row]


def _predictor(paused: Run) -> Predictor:
    return load_predictor(paused.folder / PAUSED_WEIGHTS, "cpu")


def _has_reached_its_end(run: Run) -> bool:
    if run.finished or run.until is None:
        return run.finished
    newest = checkpoints.newest_checkpoint(run.folder)
    return newest is not None and checkpoints.step_of(newest) >= run.until
