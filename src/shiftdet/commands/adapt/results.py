"""Making `adapt`'s folder an ordinary run folder of the chosen model."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from shiftdet.atomic import replacing, write_json
from shiftdet.commands.adapt.model_selection import LAST_STAGE
from shiftdet.evaluation.metrics import Scores
from shiftdet.experiments.runs.folders import FORMAT_VERSION, METRICS, read_json
from shiftdet.experiments.runs.results import (
    RunResult,
    facts,
    provenance,
    read_result,
    rescore,
    samples,
)
from shiftdet.experiments.runs.run import Run
from shiftdet.experiments.runs.scores import scores_as_json
from shiftdet.report.choice import Choice
from shiftdet.report.pages.comparison_page import ComparedRun, write_comparison
from shiftdet.training import weights
from shiftdet.training.monitoring import history
from shiftdet.training.monitoring.evaluator import SCORES_FILE

CHOICE = "choice.json"


@dataclass(frozen=True)
class Adaptation(RunResult):
    choice: Choice
    baseline: Scores | None  # of the fair source-only model, if it was trained to the end


@dataclass(frozen=True)
class _Stored:
    choice: Choice
    baseline: Scores | None = None
    format_version: int = FORMAT_VERSION


def collect(folder: Path, choice: Choice, chains: dict[str, list[Run]]) -> None:
    """Copy what the chosen model's runs left. The weights come last, and mark it as trained."""
    last, fair = chains[choice.chosen][-1], chains[choice.entries[0].name][-1]
    stages = dict.fromkeys(run.folder for run in chains[choice.chosen])
    history.write_history(folder, [row for part in stages for row in history.read_history(part)])
    baseline = read_result(fair.folder).scores if fair.trained else None
    write_json(folder / CHOICE, _Stored(choice, baseline))
    for name in ("recipe.yaml", SCORES_FILE, weights.FILE_NAME):
        with (last.folder / name).open("rb") as original, replacing(folder / name) as copy:
            shutil.copyfileobj(original, copy)


def finish(base: Run, plan: Mapping[str, str]) -> None:
    """Write the report, then metrics.json. The candidates' folders need not be there any more."""
    stored = _read(base.folder)
    choice, name = stored.choice, stored.choice.entries[0].name
    stages = [base.folder / stage / name for stage in ("candidates", LAST_STAGE)]
    fair = replace(base, folder=stages[stages[1].exists()])
    if not (base.folder / SCORES_FILE).exists():  # --val has changed, so its old scores must go
        entries = tuple(replace(e, map50=None, midway_map50=None) for e in choice.entries)
        choice = replace(choice, entries=entries)
        if fair.trained:
            rescore(fair, "cpu")
        stored = _Stored(choice, read_result(fair.folder).scores if fair.trained else None)
        write_json(base.folder / CHOICE, stored)
        rescore(base, "cpu")
    predictor, scores = weights.load_predictor(base.folder, "cpu"), read_result(base.folder).scores
    rows = history.read_history(base.folder)
    compared = [ComparedRun(choice.chosen, scores, rows, samples(base, predictor=predictor))]
    if choice.chosen != name and fair.trained:
        rows = [
            row for part in (base.folder / "burn_in", *stages) for row in history.read_history(part)
        ]
        compared.insert(0, ComparedRun(name, stored.baseline, rows, samples(fair)))
    write_comparison(
        base.folder,
        title="Adapting to the target",
        runs=compared,
        notes=base.domains.notes,
        choice=choice,
        facts={**facts(base), **plan, "Model": choice.chosen},
    )
    outcome = {"model": choice.chosen, "weights": predictor.origin, "winner": choice.chosen}
    content = scores_as_json(scores) | provenance(base) | outcome | {"choice": choice}
    write_json(base.folder / METRICS, content)


def read_adaptation(folder: Path) -> Adaptation:
    stored = _read(folder)
    return Adaptation(folder, read_result(folder).scores, stored.choice, stored.baseline)


def _read(folder: Path) -> _Stored:
    if (folder / CHOICE).exists():
        return read_json(folder / CHOICE, _Stored)
    # Version 0.1 kept the choice in metrics.json alone.
    path = folder / METRICS if (folder / METRICS).exists() else folder / f"previous_{METRICS}"
    stored = read_json(path, _Stored)
    fair = folder / "candidates" / stored.choice.entries[0].name
    return replace(
        stored, baseline=read_result(fair).scores if (fair / SCORES_FILE).exists() else None
    )
