"""How good a detector is on a target that has no labels. docs/adapting.md has the evidence.

The score joins two AP50s, each of which sees what the other cannot. On source images in the
target's colours the labels are true, but the shift is only imitated. Between a target image and its
mirror image in the source's colours the shift is real, and the second shows what the shift hides.
But a mistake that is made in both counts as right.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import numpy as np

from shiftdet.data.dataset import Objects
from shiftdet.evaluation.metrics import score_objects
from shiftdet.evaluation.predictions import Prediction
from shiftdet.settings import require_positive

LENIENCE = 0.75  # a model is less sure on the target, so this fraction of its threshold will do
CLEAR_OBJECTS, CLEAR_AGREEMENT = 8, 50  # a class with both is surely in the target


@dataclass(frozen=True, kw_only=True)
class LabelFreeSettings:
    # At each evaluation, "log" records the score, and "select" also lets it choose the weights.
    use: Literal["never", "log", "select"] = "never"
    images: int = 512  # of each domain
    scale: float = 1.0  # source images are scored at this many times their size; `adapt` sets it
    classes: int = 0  # a model that finds fewer classes in the target loses points; `adapt` sets it

    def __post_init__(self) -> None:
        require_positive(self, "label_free", "images", "scale")


@dataclass(frozen=True)
class TargetScore:
    """From 0 to 100. It ranks models of one task; it is no estimate of their AP."""

    score: float  # the mean over classes of the geometric mean of the next two
    restyled: float
    agreement: float
    classes: int  # how many are surely in the target


def target_score(
    source_truths: Sequence[Objects],
    restyled: Sequence[Prediction],
    plain: Sequence[Prediction],
    mirrored: Sequence[Prediction],
    classes: Sequence[str],
    least_classes: int = 0,
) -> TargetScore:
    """`plain` and `mirrored` are of the same target images, both in the plain one's pixels.

    The target may hold other classes and other numbers of objects than the source, so nothing
    here expects a count. More detections earn nothing by themselves.
    """
    on_source = score_objects(source_truths, restyled, classes).per_class_allpoint
    thresholds = LENIENCE * break_even(source_truths, restyled, len(classes))
    both_ways = [
        score_objects([_as_objects(p.above(thresholds)) for p in first], second, classes)
        for first, second in ((plain, mirrored), (mirrored, plain))
    ]
    found = {
        name: fmean(way.per_class_allpoint.get(name, 0) for way in both_ways)
        for name in on_source
        if any(name in way.per_class_allpoint for way in both_ways)
    }
    if not found:
        return TargetScore(0, fmean([*on_source.values()] or [0]), 0, 0)
    # A class that is not found may be absent, so it takes the others' mean.
    agreement = {name: found.get(name, fmean(found.values())) for name in on_source}
    score = fmean((on_source[name] * agreement[name]) ** 0.5 for name in on_source)
    labels = np.concatenate([p.above(thresholds).labels for p in plain])
    counts = dict(zip(classes, np.bincount(labels, minlength=len(classes)).tolist(), strict=True))
    return TargetScore(
        score * len(found) / max(len(found), least_classes),
        fmean(on_source.values()),
        fmean(agreement.values()),
        sum(counts[name] >= CLEAR_OBJECTS and found[name] >= CLEAR_AGREEMENT for name in found),
    )


def break_even(truths: Sequence[Objects], found: Sequence[Prediction], classes: int) -> np.ndarray:
    """Each class's score at which a model reports as many objects as there are."""
    counts = np.bincount(np.concatenate([t.labels[~t.crowd] for t in truths]), minlength=classes)
    scores, labels = (
        np.concatenate([getattr(p, key) for p in found]) for key in ("scores", "labels")
    )
    best = (np.sort(scores[labels == label])[::-1][:count] for label, count in enumerate(counts))
    return np.array([values.min(initial=np.inf) for values in best])


def _as_objects(found: Prediction) -> Objects:
    return Objects.of_boxes(found.boxes, found.labels, np.zeros(len(found.labels), bool))
