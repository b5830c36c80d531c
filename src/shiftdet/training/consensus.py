"""Detections that several views of an image agree on. They are better than those of any one view.

Many false detections vanish with a change of scale or in a mirror, and most true ones stay.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import torch
from torch.nn import functional as F
from torchvision.ops import batched_nms, box_iou

from shiftdet.adaptation.augmentation.strong import StrongSettings
from shiftdet.data import transforms
from shiftdet.data.dataset import Dataset
from shiftdet.evaluation.predictions import Prediction
from shiftdet.training.predictor import Predictor, Resized

ZOOMS = (0.75, 1.3)  # of the further views, which are also mirrored and inverted if training is
COST = 1 + sum(zoom**2 for zoom in ZOOMS)  # in passes over an image
SAME_OBJECT_IOU = 0.5
STRIP = 256  # objects at a time, from left to right, so that a crowded image stays cheap


def predict(predictor: Predictor, dataset: Dataset, rows: Sequence[int]) -> Iterator[Prediction]:
    """As `Predictor.predict`, but from all the views of each image."""
    strong, mirrors = predictor.recipe.terms.get("strong"), predictor.recipe.input.flip
    inverts = isinstance(strong, StrongSettings) and strong.invert > 0

    def views(image: Resized) -> Iterator[Resized]:
        yield image
        pixels = image.pixels.flip(-1) if mirrors else image.pixels
        pixels = 255 - pixels if inverts else pixels
        for zoom in ZOOMS:
            height, width = (max(round(zoom * side), 1) for side in pixels.shape[1:])
            yield replace(image, pixels=transforms.resize(pixels, (height, width)))

    found = predictor.detect(chain.from_iterable(map(views, predictor.read_all(dataset, rows))))
    for row in rows:
        plain, *others = islice(found, 1 + len(ZOOMS))
        if mirrors:
            _, width = dataset.size(row)
            others = [replace(o, boxes=transforms.flip_boxes(o.boxes, width)) for o in others]
        yield fuse([plain, *others])


def fuse(views: Sequence[Prediction]) -> Prediction:
    """Weighted boxes fusion (Solovyev et al. 2021). A view that misses an object gives it 0."""
    boxes, scores, labels = (
        torch.from_numpy(np.concatenate([getattr(view, key) for view in views]))
        for key in ("boxes", "scores", "labels")
    )
    of_view = torch.block_diag(*(torch.ones(len(view.scores), 1) for view in views))
    leaders = batched_nms(boxes, scores, labels, SAME_OBJECT_IOU)
    if not len(leaders):
        return views[0]
    fused_boxes, fused_scores = torch.zeros_like(boxes), torch.zeros_like(scores)
    for strip in leaders[boxes[leaders, 0].argsort()].split(STRIP):
        near = (boxes[:, 2] >= boxes[strip, 0].min()) & (boxes[:, 0] <= boxes[strip, 2].max())
        overlaps = box_iou(boxes[strip], boxes[near]) > SAME_OBJECT_IOU
        votes = (overlaps & (labels[strip, None] == labels[near])) * scores[near]
        fused_scores[strip] = (votes[..., None] * of_view[near]).amax(dim=1).mean(dim=1)
        fused_boxes[strip] = F.normalize(votes.square(), p=1) @ boxes[near]
    # A stray box beside an object takes that object's votes too, and so becomes a copy of it.
    fused = [part[leaders] for part in (fused_boxes, fused_scores, labels)]
    kept = batched_nms(*fused, SAME_OBJECT_IOU)
    return Prediction(*(part[kept].numpy() for part in fused))
