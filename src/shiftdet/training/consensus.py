"""Detections that several views of an image agree on. They are better than those of any one view.

A false detection seldom survives a change of scale or a mirror, and a true one mostly does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torchvision.ops import batched_nms, box_iou

from shiftdet.data import transforms
from shiftdet.data.dataset import Dataset
from shiftdet.evaluation.predictions import Prediction
from shiftdet.training.predictor import Predictor, Resized

ZOOMS = (1.0, 0.75, 1.3)  # all but the first are mirrored too, if training mirrors images
COST = sum(zoom**2 for zoom in ZOOMS)  # in passes over an image
SAME_OBJECT_IOU = 0.5
BLOCK = 512  # detections at a time, which bounds the memory that a crowded image takes


def predict(predictor: Predictor, dataset: Dataset, rows: Sequence[int]) -> Iterator[Prediction]:
    """As `Predictor.predict`, but from all the views of each image."""
    mirrors = [predictor.recipe.input.flip and zoom != 1 for zoom in ZOOMS]
    found = predictor.detect(
        _view(image, zoom, is_mirrored)
        for image in predictor.read_all(dataset, rows)
        for zoom, is_mirrored in zip(ZOOMS, mirrors, strict=True)
    )
    for row in rows:
        _, width = dataset.size(row)
        yield fuse(
            [
                replace(own, boxes=transforms.flip_boxes(own.boxes, width)) if is_mirrored else own
                for own, is_mirrored in zip(islice(found, len(ZOOMS)), mirrors, strict=True)
            ]
        )


def fuse(views: Sequence[Prediction]) -> Prediction:
    """Weighted boxes fusion (Solovyev et al. 2021). A view that misses an object gives it 0."""
    boxes, scores, labels = (
        torch.from_numpy(np.concatenate([getattr(view, key) for view in views]))
        for key in ("boxes", "scores", "labels")
    )
    leaders = batched_nms(boxes, scores, labels, SAME_OBJECT_IOU)
    mean_boxes, mean_scores = boxes[leaders], scores[leaders]
    for block in torch.arange(len(leaders)).split(BLOCK):
        own = leaders[block]
        is_same = (box_iou(boxes[own], boxes) > SAME_OBJECT_IOU) & (labels[own, None] == labels)
        votes = is_same * scores
        by_view = votes.split([len(view.scores) for view in views], dim=1)
        mean_scores[block] = sum(v.amax(dim=1) for v in by_view if v.numel()) / len(views)
        mean_boxes[block] = torch.nn.functional.normalize(votes.square(), p=1) @ boxes
    order = mean_scores.argsort(descending=True, stable=True)
    return Prediction(*(part[order].numpy() for part in (mean_boxes, mean_scores, labels[leaders])))


def _view(image: Resized, zoom: float, is_mirrored: bool) -> Resized:
    height, width = (max(round(zoom * side), 1) for side in image.pixels.shape[1:])
    pixels = transforms.resize(image.pixels, (height, width))
    return replace(image, pixels=pixels.flip(-1) if is_mirrored else pixels)
