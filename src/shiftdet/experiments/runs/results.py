"""Finishing a trained run: its report and its metrics.json."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from shiftdet.atomic import write_json
from shiftdet.data.classes import count_boxes
from shiftdet.data.dataset import evenly_spaced
from shiftdet.evaluation.metrics import Scores, score
from shiftdet.experiments.runs.folders import METRICS
from shiftdet.experiments.runs.run import Run
from shiftdet.experiments.runs.scores import scores_as_json
from shiftdet.experiments.terminal import say
from shiftdet.report.pages.run_page import write_run_report
from shiftdet.report.plots.drawing import Sample
from shiftdet.training.monitoring.evaluator import SCORES_FILE
from shiftdet.training.monitoring.history import read_history
from shiftdet.training.predictor import Predictor
from shiftdet.training.weights import FILE_NAME, load_predictor, save_weights

PICTURES = 6


@dataclass(frozen=True)
class RunResult:
    folder: Path
    scores: Scores | None  # on the validation data; None without labels


def read_result(folder: Path) -> RunResult:
    scores = json.loads((folder / SCORES_FILE).read_bytes())
    return RunResult(folder, scores and Scores(**scores))


def finish(run: Run, device: torch.device | str | None = None) -> None:
    """Write the report, then metrics.json, whose presence marks the run as finished."""
    if not (run.folder / SCORES_FILE).exists():
        rescore(run, device)
    recipe, scores = run.recipe, read_result(run.folder).scores
    predictor = load_predictor(run.folder, device)
    worst = scores.analysis.worst if scores and scores.analysis else ()
    write_run_report(
        run.folder,
        recipe=recipe.to_dict(),
        facts=facts(run) | {"Weights": predictor.origin},
        scores=scores,
        history=read_history(run.folder),
        samples=samples(run, predictor=predictor, worst=worst),
        notes=run.domains.notes,
    )
    content = scores_as_json(scores) | provenance(run) | {"weights": predictor.origin}
    write_json(run.folder / METRICS, content)


def rescore(run: Run, device: torch.device | str | None = None) -> None:
    """Score the saved weights on the run's present --val, with its present `data` and cap."""
    predictor = load_predictor(run.folder, device)
    saved, val = predictor.recipe, run.domains.val
    detector = replace(saved.detector, max_detections=run.recipe.detector.max_detections)
    if (recipe := replace(saved, data=run.recipe.data, detector=detector)) != saved:
        save_weights(replace(predictor, recipe=recipe), run.folder / FILE_NAME)
        predictor = load_predictor(run.folder, device)
    scores = None
    if val and val.labelled:
        scores = score(val, list(predictor.predict(val)), predictor.class_thresholds)
    write_json(run.folder / SCORES_FILE, scores)


def provenance(run: Run) -> dict[str, Any]:
    """What metrics.json says about where a model came from."""
    images, boxes = _target_labels(run)
    return {
        "model": run.recipe.name,
        "preset": run.recipe.preset,
        "initial_weights": run.recipe.initial_weights,
        "used_target_labels": images > 0 or _inherits_labels(run),
        "target_labels": {"images": images, "boxes": boxes},
        "data": data_as_json(run),
    }


def _target_labels(run: Run) -> tuple[int, int]:
    """How many labelled images and boxes of the target the run learns from."""
    used = [data for data in (run.domains.labelled, run.oracle and run.domains.source) if data]
    return sum(map(len, used)), sum(sum(count_boxes(data).values()) for data in used)


def _inherits_labels(run: Run) -> bool:
    """Whether it starts from a run that used target labels."""
    if not run.recipe.init:
        return False
    init = Path(run.recipe.init)
    metrics = (init if init.name != FILE_NAME else init.parent) / METRICS
    return metrics.is_file() and json.loads(metrics.read_bytes()).get("used_target_labels") is True


def data_as_json(run: Run) -> dict[str, Any]:
    return {
        role: {"location": data.location, "images": len(data), "fingerprint": data.fingerprint}
        for role, data in run.datasets.items()
    }


def introduce(run: Run, more_facts: Mapping[str, str] | None = None) -> None:
    say(*fact_lines({**facts(run), **(more_facts or {})}), *run.domains.notes)


def fact_lines(known: Mapping[str, str]) -> list[str]:
    return [f"{name + ':':<17}{value}" for name, value in known.items()]


def facts(run: Run) -> dict[str, str]:
    """What a reader needs to know about a run before looking at its scores."""
    recipe, (images, boxes) = run.recipe, _target_labels(run)
    labels = [f"{boxes:,} boxes in {images:,} images"] if images else []
    labels += ["those that the initial model used"] if _inherits_labels(run) else []
    return {
        "Model": recipe.name + (" with CAGrad" if recipe.cagrad.enabled else ""),
        "Detector": recipe.detector.type,
        "Preset": recipe.preset,
        "Steps": f"{recipe.total_steps:,}",
        "Seed": str(recipe.seed),
        "Initial weights": recipe.initial_weights,
        **{
            role.capitalize(): f"{dataset.location} ({len(dataset):,} images)"
            for role, dataset in run.datasets.items()
        },
        "Target labels": ", and ".join(labels) or "none",
    }


def samples(
    run: Run, count: int = PICTURES, predictor: Predictor | None = None, worst: Sequence[int] = ()
) -> list[Sample]:
    """Detections in the validation data, else the target or the source.

    They are of the `worst` images if those are known, and otherwise of evenly spaced ones.
    """
    *_, dataset = run.datasets.values()
    dataset = dataset.with_classes(run.domains.source.classes)  # a bare folder has none
    indices = worst[:count] or evenly_spaced(len(dataset), count)
    predictor = predictor or load_predictor(run.folder, "cpu")
    pairs = zip(indices, predictor.predict(dataset, indices), strict=True)
    return [Sample(dataset, *pair, predictor.class_thresholds) for pair in pairs]
