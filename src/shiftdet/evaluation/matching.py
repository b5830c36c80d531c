"""Pair detections with true boxes, by COCO's rules and by Pascal VOC's.

Both rules are greedy within an image and a class. Here the whole data set is matched at once, on
flat arrays of the few pairs that overlap enough to matter, which is what makes scoring fast.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shiftdet.data.dataset import ANY_CLASS, Objects, box_areas
from shiftdet.evaluation.predictions import Prediction

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
# Any size, small, medium, large. As in pycocotools, an area on a border belongs to both sides.
AREA_RANGES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])
# Per image and class, for COCO's metrics only. It is lifted for data with more objects than that.
MAX_DETECTIONS = 100
BLOCK = 256  # detections that are compared with an image's true boxes at once


@dataclass(frozen=True)
class Outcomes:
    """The verdict on each detection: [areas, thresholds, n] for COCO, [n] for VOC."""

    hit: np.ndarray
    counted: np.ndarray  # false where a detection is neither right nor wrong


@dataclass(frozen=True)
class Matches:
    """Every detection of a data set, in image order, with its verdicts."""

    scores: np.ndarray
    labels: np.ndarray
    rows: np.ndarray  # each one's place among all the predictions, end to end
    found: np.ndarray  # the true box, among all, that it takes by COCO's rules at IoU 0.5, or -1
    coco: Outcomes
    voc: Outcomes
    objects: np.ndarray  # [areas, classes]: how many there were to find


@dataclass(frozen=True)
class _Pairs:
    """A detection, a true box of its image and class, and their overlap, a row each."""

    detection: np.ndarray
    truth: np.ndarray
    overlap: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> _Pairs:
        return _Pairs(self.detection[rows], self.truth[rows], self.overlap[rows])


def match(truths: Sequence[Objects], predictions: Sequence[Prediction], classes: int) -> Matches:
    """Judge each image's detections against its true boxes. Needs at least one image."""
    boxes = np.concatenate([found.boxes for found in predictions], dtype=np.float64)
    scores = np.concatenate([found.scores for found in predictions])
    labels = np.concatenate([found.labels for found in predictions])
    if ((labels < 0) | (labels >= classes)).any():
        raise ValueError(f"Predicted labels must lie between 0 and {classes - 1}.")
    images = np.repeat(np.arange(len(predictions)), [len(found.scores) for found in predictions])
    groups = images * classes + labels
    order = np.lexsort((-scores, groups))
    boxes, scores, labels, groups = boxes[order], scores[order], labels[order], groups[order]

    true_boxes = np.concatenate([truth.boxes for truth in truths], dtype=np.float64)
    true_labels = np.concatenate([truth.labels for truth in truths])
    crowd = np.concatenate([truth.crowd for truth in truths])
    wanted = _in_range(np.concatenate([truth.areas for truth in truths])) & ~crowd

    detection, truth = touching_pairs(truths, predictions)
    detection = np.argsort(order)[detection]
    alike = (labels[detection] == true_labels[truth]) | (true_labels[truth] == ANY_CLASS)
    detection, truth = detection[alike], truth[alike]
    found, true = boxes[detection], true_boxes[truth]
    coco_pairs = _Pairs(detection, truth, overlap(found, true, crowd[truth]))
    # The VOC kit's xmax - xmin + 1 is our x2 - x1: the reader has already added that pixel.
    voc_pairs = _Pairs(detection, truth, overlap(found, true, crowd=False))
    within_limit = (_rank(groups) < MAX_DETECTIONS) | is_crowded(truths)
    return Matches(
        scores,
        labels,
        order,
        *_match_coco(coco_pairs, groups, within_limit, _in_range(box_areas(boxes)), wanted, crowd),
        _match_voc(voc_pairs, len(scores), crowd),
        np.stack([np.bincount(true_labels[row], minlength=classes) for row in wanted]),
    )


def is_crowded(truths: Sequence[Objects]) -> bool:
    """Whether COCO's limit would keep perfect detections from a perfect score."""
    return any(
        np.bincount(truth.labels[~truth.crowd], minlength=1).max() > MAX_DETECTIONS
        for truth in truths
        if len(truth) > MAX_DETECTIONS
    )


def _touching(found: np.ndarray, true: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Indices of the pairs of boxes that overlap. A crowd is compared a strip at a time."""
    if len(found) > BLOCK:
        pairs = []
        for rows in np.array_split(found[:, 0].argsort(), len(found) // BLOCK + 1):
            left, right = found[rows, 0].min(), found[rows, 2].max()
            columns = np.flatnonzero((true[:, 2] > left) & (true[:, 0] < right))
            row, column = _touching(found[rows], true[columns])
            pairs.append([rows[row], columns[column]])
        return tuple(np.concatenate(pairs, axis=1))
    near = (found[:, 0, None] < true[:, 2]) & (found[:, 2, None] > true[:, 0])
    near &= (found[:, 1, None] < true[:, 3]) & (found[:, 3, None] > true[:, 1])
    rows, columns = near.nonzero()
    return rows, columns


def touching_pairs(
    truths: Sequence[Objects], predictions: Sequence[Prediction]
) -> tuple[np.ndarray, np.ndarray]:
    """Indices of the detections and true boxes, among all, that overlap in one image."""
    detections, objects = [], []
    first_detection = first_object = 0
    for truth, found in zip(truths, predictions, strict=True):
        rows, columns = _touching(found.boxes, truth.boxes)
        detections.append(rows + first_detection)
        objects.append(columns + first_object)
        first_detection += len(found.labels)
        first_object += len(truth.labels)
    return np.concatenate(detections), np.concatenate(objects)


def _match_coco(
    pairs: _Pairs,
    groups: np.ndarray,
    within_limit: np.ndarray,
    in_range: np.ndarray,
    wanted: np.ndarray,
    crowd: np.ndarray,
) -> tuple[np.ndarray, Outcomes]:
    """Each detection, best first, takes the free box that it overlaps most, a wanted one if any."""
    pairs = pairs[(pairs.overlap >= IOU_THRESHOLDS[0]) & within_limit[pairs.detection]]
    pairs = pairs[np.lexsort((pairs.truth, pairs.overlap, pairs.detection))]
    contenders, contender = np.unique(pairs.detection, return_inverse=True)
    turns = _rank(groups[contenders])[contender]

    settings = (len(AREA_RANGES), len(IOU_THRESHOLDS))
    free = np.ones((*settings, len(crowd)), bool)
    hit = np.zeros((*settings, len(groups)), bool)
    found = np.full(len(groups), -1)
    counted = (in_range & within_limit)[:, None].repeat(len(IOU_THRESHOLDS), axis=1)
    # Detections of different images or classes never compete, so they all move in the same turn.
    for rows in np.split(turns.argsort(kind="stable"), np.bincount(turns).cumsum())[:-1]:
        now = pairs[rows]
        count = len(now.truth)
        possible = free[..., now.truth] & (now.overlap >= IOU_THRESHOLDS[:, None])
        # Rows ascend in overlap, so the row number orders the choices; 0 means no choice.
        appeal = np.arange(1, count + 1) + count * wanted[:, None, now.truth]
        starts = np.flatnonzero(_rank(now.detection) == 0)
        best = np.maximum.reduceat(appeal * possible, starts, axis=-1)
        area, threshold, _ = chosen = best.nonzero()
        taken = now[(best[chosen] - 1) % count]
        verdict = wanted[area, taken.truth]
        hit[area, threshold, taken.detection] = counted[area, threshold, taken.detection] = verdict
        free[area, threshold, taken.truth] = crowd[taken.truth]
        plain = taken[(area == 0) & (threshold == 0) & verdict]
        found[plain.detection] = plain.truth
    return found, Outcomes(hit, counted)


def _match_voc(pairs: _Pairs, detections: int, difficult: np.ndarray) -> Outcomes:
    """Each detection claims the box that it overlaps most; only the first claim is right."""
    pairs = pairs[pairs.overlap >= 0.5]
    pairs = pairs[np.lexsort((pairs.truth, -pairs.overlap, pairs.detection))]
    claims = pairs[_rank(pairs.detection) == 0]
    counted = np.ones(detections, bool)
    counted[claims.detection] = ~difficult[claims.truth]
    hit = np.zeros(detections, bool)
    hit[claims.detection[np.unique(claims.truth, return_index=True)[1]]] = True
    return Outcomes(hit & counted, counted)


def overlap(found: np.ndarray, true: np.ndarray, crowd: np.ndarray | bool) -> np.ndarray:
    """Row-wise IoU; against a crowd region, the share of the detection that lies inside it."""
    sides = np.minimum(found[:, 2:], true[:, 2:]) - np.maximum(found[:, :2], true[:, :2])
    shared = sides.clip(min=0).prod(axis=1)
    whole = np.where(crowd, box_areas(found), box_areas(found) + box_areas(true) - shared)
    return np.divide(shared, whole, out=np.zeros_like(shared), where=shared > 0)


def _in_range(areas: np.ndarray) -> np.ndarray:
    return (areas >= AREA_RANGES[:, :1]) & (areas <= AREA_RANGES[:, 1:])


def _rank(ascending: np.ndarray) -> np.ndarray:
    """Each value's position among its equals."""
    return np.arange(len(ascending)) - np.searchsorted(ascending, ascending)
