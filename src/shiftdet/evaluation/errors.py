"""Which errors a detector makes, and what each kind costs. The kinds follow TIDE's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shiftdet.data.dataset import Objects
from shiftdet.evaluation.matching import match, overlap, touching_pairs
from shiftdet.evaluation.precision import COCO_RECALLS, by_class, precision_at_hits, sampled_curve
from shiftdet.evaluation.predictions import Prediction, Thresholds

KINDS = ("class", "location", "duplicate", "background", "missed")
CLASS, LOCATION, DUPLICATE, BACKGROUND, MISSED, RIGHT = range(6)
RIGHT_IOU, NEAR_IOU = 0.5, 0.1
WORST_IMAGES = 6


@dataclass(frozen=True)
class ErrorAnalysis:
    """Plain values, as JSON holds them. Rates run from 0 to 100, and are None for 0 of 0.

    `ap50_lost` and `curves` take in every detection, and the rest those that reach `threshold`.
    """

    threshold: dict[str, float]
    precision: float | None
    recall: float | None
    errors: dict[str, int]  # by kind
    ap50_lost: dict[str, float]  # what AP50 would gain without the errors of one kind
    objects: dict[str, int]
    per_class_precision: dict[str, float | None]
    per_class_recall: dict[str, float | None]
    confusion: list[dict[str, Any]]  # true, detected and count; None stands for nothing
    curves: dict[str, list[float]]  # precision at recalls of 0, 1, ... 100
    worst: list[int]  # the images with the most errors, worst first


@dataclass(frozen=True)
class _Judged:
    """Detections that are right or wrong, and the data set's true boxes."""

    scores: np.ndarray
    labels: np.ndarray
    images: np.ndarray
    kinds: np.ndarray
    truths: np.ndarray  # the true box that each one finds or was meant for, or -1
    true_labels: np.ndarray
    is_object: np.ndarray

    def take(self, rows: np.ndarray) -> _Judged:
        columns = ("scores", "labels", "images", "kinds", "truths")
        return replace(self, **{name: getattr(self, name)[rows] for name in columns})

    def unreached_by(self, *kinds: int) -> np.ndarray:
        """Whether each true box is an object for which there is no detection of these kinds."""
        unreached = self.is_object.copy()
        unreached[self.truths[np.isin(self.kinds, kinds)]] = False
        return unreached

    def best_attempts(self, kind: int) -> np.ndarray:
        """For each object that was not found, its best detection of this kind."""
        rows = np.flatnonzero(self.kinds == kind)
        rows = rows[self.unreached_by(RIGHT)[self.truths[rows]]]
        rows = rows[np.argsort(-self.scores[rows], kind="stable")]
        return rows[np.unique(self.truths[rows], return_index=True)[1]]


def analyse(
    truths: Sequence[Objects],
    predictions: Sequence[Prediction],
    classes: Sequence[str],
    thresholds: Thresholds,
) -> ErrorAnalysis:
    """Needs at least one object."""
    judged, least = _judge(truths, predictions, len(classes)), np.full(len(classes), thresholds)
    shown = judged.take(judged.scores >= least[judged.labels])
    is_right, missed = shown.kinds == RIGHT, shown.unreached_by(RIGHT, CLASS, LOCATION)
    objects, detected, right = (
        np.bincount(labels, minlength=len(classes)).tolist()
        for labels in (judged.true_labels[judged.is_object], shown.labels, shown.labels[is_right])
    )
    counts = [*np.bincount(shown.kinds, minlength=MISSED)[:MISSED].tolist(), int(missed.sum())]
    owners = np.repeat(np.arange(len(truths)), [len(truth) for truth in truths])
    blamed = Counter(sorted([*shown.images[~is_right].tolist(), *owners[missed].tolist()]))
    present = np.flatnonzero(objects)
    curves = _curves(judged, present, len(classes))
    return ErrorAnalysis(
        threshold=dict(zip(classes, least.tolist(), strict=True)),
        precision=_rate(sum(right), sum(detected)),
        recall=_rate(sum(right), sum(objects)),
        errors=dict(zip(KINDS, counts, strict=True)),
        ap50_lost={
            name: float((_curves(_without(judged, kind), present, len(classes)) - curves).mean())
            for kind, name in enumerate(KINDS)
        },
        objects=dict(zip(classes, objects, strict=True)),
        per_class_precision=dict(
            zip(classes, map(_rate, right, detected, strict=True), strict=True)
        ),
        per_class_recall=dict(zip(classes, map(_rate, right, objects, strict=True), strict=True)),
        confusion=_confusion(shown, classes),
        curves={classes[int(k)]: c.round(1).tolist() for k, c in zip(present, curves, strict=True)},
        worst=[image for image, _ in blamed.most_common(WORST_IMAGES)],
    )


def _judge(truths: Sequence[Objects], predictions: Sequence[Prediction], classes: int) -> _Judged:
    matches = match(truths, predictions, classes)
    true_labels = np.concatenate([truth.labels for truth in truths])
    is_object = ~np.concatenate([truth.crowd for truth in truths])
    row, truth = touching_pairs(truths, predictions)
    iou = overlap(
        np.concatenate([found.boxes for found in predictions], dtype=np.float64)[row],
        np.concatenate([true.boxes for true in truths], dtype=np.float64)[truth],
        crowd=False,
    )
    order = iou.argsort(kind="stable")
    detection, truth, iou = np.argsort(matches.rows)[row[order]], truth[order], iou[order]
    alike = matches.labels[detection] == true_labels[truth]
    kinds, meant = np.full(len(matches.scores), BACKGROUND), matches.found.copy()
    # What is written last stays: the later rule, and within a rule the larger overlap.
    for kind, holds in (
        (LOCATION, alike & (iou >= NEAR_IOU)),
        (CLASS, ~alike & (iou >= RIGHT_IOU)),
        (DUPLICATE, alike & (iou >= RIGHT_IOU)),
    ):
        holds &= is_object[truth] & (matches.found[detection] < 0)
        kinds[detection[holds]], meant[detection[holds]] = kind, truth[holds]
    kinds[matches.found >= 0] = RIGHT
    images = np.repeat(np.arange(len(predictions)), [len(found.scores) for found in predictions])
    columns = matches.scores, matches.labels, images[matches.rows], kinds, meant
    return _Judged(*columns, true_labels, is_object).take(matches.coco.counted[0, 0])


def _without(judged: _Judged, kind: int) -> _Judged:
    """The detections and objects as they would be with every error of one kind put right."""
    if kind == MISSED:
        missed = judged.unreached_by(RIGHT, CLASS, LOCATION)
        return replace(judged, is_object=judged.is_object & ~missed)
    kinds, labels = judged.kinds.copy(), judged.labels.copy()
    if kind in (CLASS, LOCATION):
        rows = judged.best_attempts(kind)
        kinds[rows], labels[rows] = RIGHT, judged.true_labels[judged.truths[rows]]
    return replace(judged, kinds=kinds, labels=labels).take(kinds != kind)


def _curves(judged: _Judged, labels: np.ndarray, classes: int) -> np.ndarray:
    """COCO's curve at IoU 0.5 for each of `labels`. With nothing left to find, it is perfect."""
    objects = np.bincount(judged.true_labels[judged.is_object], minlength=classes)
    ranked = by_class(judged.scores, judged.labels, classes)
    curves = np.ones((len(labels), len(COCO_RECALLS)))
    for curve, label in zip(curves, labels, strict=True):
        if objects[label]:
            hit = judged.kinds[ranked[label]] == RIGHT
            precision = precision_at_hits(hit, counted=np.ones_like(hit))
            curve[:] = sampled_curve(precision, objects[label], COCO_RECALLS)
    return 100 * curves


def _confusion(shown: _Judged, classes: Sequence[str]) -> list[dict[str, Any]]:
    """Each object and each detection is in exactly one cell."""
    is_paired, nothing = shown.kinds == RIGHT, len(classes)
    is_paired[shown.best_attempts(CLASS)] = True
    true = np.where(is_paired, shown.true_labels[shown.truths], nothing)
    cells = Counter(zip(true.tolist(), shown.labels.tolist(), strict=True))
    unseen = shown.true_labels[shown.unreached_by(RIGHT, CLASS)]
    cells.update((label, nothing) for label in unseen.tolist())
    names = [*classes, None]
    return [
        {"true": names[row], "detected": names[column], "count": count}
        for (row, column), count in sorted(cells.items())
    ]


def _rate(part: int, whole: int) -> float | None:
    return 100 * part / whole if whole else None
