"""A model's labels of the target: a finished `labeller`'s, or the run's own `pseudo_labels`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shiftdet.adaptation.self_training.labeller import LabellerSettings
from shiftdet.adaptation.self_training.pseudo_labels import PseudoLabelSettings
from shiftdet.data.dataset import Dataset, Objects, fold
from shiftdet.evaluation import thresholds
from shiftdet.evaluation.predictions import Prediction
from shiftdet.settings import require
from shiftdet.training import consensus
from shiftdet.training.predictor import Predictor
from shiftdet.training.recipe import Recipe
from shiftdet.training.weights import load_predictor
from shiftdet.training.workers import Workers

# Self-training looks at no more than this fraction of the pixels that it trains on. That takes
# about a seventh of its time, however large the target is.
LABELLED_PIXELS = 0.5


def target_to_train_on(
    recipe: Recipe, target: Dataset, classes: tuple[str, ...], workers: Workers
) -> Dataset:
    """The target without any labels of its own, and with the labeller's if the recipe has one."""
    target, settings = target.without_labels(), recipe.terms.get("labeller")
    if "pseudo_labels" in recipe.terms:
        require(not settings, "Use either the term 'labeller' or 'pseudo_labels', not both.")
        return replace(target, classes=classes, labelled=True)  # with no objects yet
    if not isinstance(settings, LabellerSettings):
        return target
    labeller = load_predictor(settings.model(), workers.device)
    missing = [name for name in classes if fold(name) not in map(fold, labeller.classes)]
    require(
        not missing,  # their objects would be learnt as background
        f"The labeller {settings.weights} lacks the classes {', '.join(missing)}. "
        "Train it on the same source.",
    )
    least = np.array([settings.min_score or own for own in labeller.class_thresholds])
    rows = range(len(target))
    found = labeller.predict(target, workers.shard(rows))
    kept = workers.unshard([image.above(settings.doubt * least) for image in found])
    return with_labels(target, _labels(rows, kept, least), labeller.classes).with_classes(classes)


def pseudo_labels(
    settings: PseudoLabelSettings,
    predictor: Predictor,
    target: Dataset,
    workers: Workers,
) -> dict[str, Tensor]:
    """The model's labels of the target, or of a random part of a large one."""
    rows = _affordable_rows(settings, predictor.recipe, target)
    workers.agree_on_norms(predictor.detector)
    found = workers.unshard(list(consensus.predict(predictor, target, workers.shard(rows))))
    sample = found[: thresholds.MOST_IMAGES]
    least = settings.strictness * np.array(
        thresholds.without_labels(sample, len(predictor.classes))
    )
    return _labels(rows, [image.above(settings.doubt * least) for image in found], least)


def _affordable_rows(settings: PseudoLabelSettings, recipe: Recipe, target: Dataset) -> list[int]:
    steps = recipe.total_steps * (1 - settings.start)
    images = recipe.micro_batches * (recipe.batch.images + recipe.batch.images_of("target"))
    left = LABELLED_PIXELS * steps * images * recipe.input.training_pixels(*target.median_size)
    rows = []
    for row in np.random.default_rng(recipe.seed).permutation(len(target)).tolist():
        rows.append(row)
        left -= consensus.COST * math.prod(recipe.input.resized_shape(*target.size(row)))
        if left <= 0:
            break
    return rows


def with_labels(target: Dataset, labels: Mapping[str, Tensor], classes: tuple[str, ...]) -> Dataset:
    """The images that a model has labelled. Its doubtful detections are ignore regions."""
    rows, owners, *objects = (
        labels[key].cpu().numpy() for key in ("rows", "owners", "boxes", "labels", "doubtful")
    )
    part = replace(target, table=target.table.take(rows), classes=classes)
    part = part.with_objects(owners, Objects.of_boxes(*objects))
    return replace(part, labelled=True, model_labelled=True)


def _labels(
    rows: Sequence[int], found: Sequence[Prediction], least: np.ndarray
) -> dict[str, Tensor]:
    boxes, scores, labels = (
        np.concatenate([getattr(image, key) for image in found])
        for key in ("boxes", "scores", "labels")
    )
    owners = np.arange(len(found)).repeat([len(image.scores) for image in found])
    columns = {"rows": rows, "owners": owners, "boxes": boxes, "labels": labels}
    columns["doubtful"] = scores < least[labels]
    return {name: torch.as_tensor(values) for name, values in columns.items()}
