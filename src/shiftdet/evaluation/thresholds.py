"""For each class, the score from which a detection is worth acting on."""

from collections.abc import Sequence

import numpy as np

from shiftdet.data.dataset import Objects
from shiftdet.evaluation.matching import match
from shiftdet.evaluation.precision import by_class
from shiftdet.evaluation.predictions import CONFIDENT, Prediction

MOST_IMAGES = 100  # of a data set, to choose thresholds on
GRID = np.arange(5, 96) / 100
PLATEAU = 0.97  # of the best F1: thresholds that do this well are alike, and their mean is safest
PRIOR_OBJECTS = 10  # a class's labels count as much as the label-free rule when it has this many
# Without labels, a threshold is a fraction of the class's best scores, which sink as its others do.
PEAK_DETECTIONS, OF_PEAK = 5, 0.6
WEAKEST_CLASS = 0.65  # of the best class's peak; the peak of an absent class is a false detection


def f1_curves(
    truths: Sequence[Objects], predictions: Sequence[Prediction], classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """F1 at IoU 0.5 for each class and threshold of `GRID`, and each class's number of objects."""
    matches = match(truths, predictions, classes)
    hit, counted = matches.coco.hit[0, 0], matches.coco.counted[0, 0]
    curves = np.zeros((classes, len(GRID)))
    for label, rows in enumerate(by_class(matches.scores, matches.labels, classes)):
        right, shown = (
            np.searchsorted(-matches.scores[rows[which[rows]]], -GRID, side="right")
            for which in (hit, counted)
        )
        curves[label] = 2 * right / (shown + matches.objects[0, label]).clip(min=1)
    return curves, matches.objects[0]


def from_labels(
    truths: Sequence[Objects], predictions: Sequence[Prediction], prior: Sequence[float]
) -> tuple[float, ...]:
    """The thresholds with the best F1. A class with few objects stays near its `prior`."""
    curves, objects = f1_curves(truths, predictions, len(prior))
    best = np.array([GRID[curve >= PLATEAU * curve.max()].mean() for curve in curves])
    trust = curves.any(axis=1) * objects / (objects + PRIOR_OBJECTS)
    return tuple((trust * best + (1 - trust) * np.array(prior)).round(3).tolist())


def without_labels(predictions: Sequence[Prediction], classes: int) -> tuple[float, ...]:
    """From the model's scores on the target alone. It expects no number of objects."""
    scores, labels = (
        np.concatenate([getattr(found, key) for found in predictions])
        for key in ("scores", "labels")
    )
    if not len(scores):
        return (CONFIDENT,) * classes
    floor = WEAKEST_CLASS * _peak(scores)
    peaks = np.array([max(_peak(scores[labels == label]), floor) for label in range(classes)])
    return tuple((OF_PEAK * peaks).clip(GRID[0], GRID[-1]).round(3).tolist())


def _peak(scores: np.ndarray) -> float:
    return float(np.sort(scores)[-PEAK_DETECTIONS:].mean()) if len(scores) else 0
