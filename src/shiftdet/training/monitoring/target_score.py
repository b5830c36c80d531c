"""Running a detector on the views that the label-free score compares."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np
import torch

from shiftdet.adaptation.augmentation.rescale import RescaleSettings
from shiftdet.adaptation.augmentation.restyle import RestyleSettings, match_colours
from shiftdet.data import transforms
from shiftdet.data.batches import prefetch, stack_images
from shiftdet.data.crops import SampleReader
from shiftdet.data.dataset import Dataset, Objects, evenly_spaced
from shiftdet.data.transforms import Sample
from shiftdet.detectors.structures import Detections
from shiftdet.evaluation.label_free import target_score
from shiftdet.evaluation.predictions import Prediction
from shiftdet.training.predictor import Predictor, Resized
from shiftdet.training.workers import Workers

MIN_IMAGES_OF_A_CLASS = 4
SECOND_ZOOM = 1.15  # in place of the mirror, for classes that have a left and a right


def score_on_target(
    predictor: Predictor, source: Dataset, target: Dataset, workers: Workers, images: int
) -> dict[str, float]:
    """The fields of `TargetScore`, and `scale`: the target's objects' size beside the source's.

    Every model of a pair is scored on the same images, about `images` of each domain.
    """
    settings, uncached = predictor.recipe.label_free, replace(predictor.recipe.input, cache=0)
    ours, theirs = (SampleReader(dataset, uncached) for dataset in (source, target))
    sources = _with_rare_classes(source, evenly_spaced(len(source), images))
    targets = evenly_spaced(len(target), images)

    def pair(place: int) -> tuple[Sample, Sample]:
        own = ours.overview(sources[place % len(sources)], settings.scale)
        return own, theirs.overview(targets[place % len(targets)])

    on_source, on_target = [], []
    places = workers.shard(range(max(len(sources), len(targets))))
    for place, (own, other) in zip(
        places, prefetch(pair, places, workers.loader_threads), strict=True
    ):
        if place < len(sources):
            truth = Objects.of_boxes(own.boxes, own.labels, own.ignored)
            on_source.append((truth, _detect(predictor, _restyled(own, other))))
        if place < len(targets):
            on_target.append((_detect(predictor, other), _second(predictor, _restyled(other, own))))
    known, restyled = zip(*workers.unshard(on_source), strict=True)
    plain, second = zip(*workers.unshard(on_target), strict=True)
    result = target_score(known, restyled, plain, second, predictor.classes, settings.classes)
    further = RescaleSettings().estimate(_tensors(restyled), _tensors(plain))
    return asdict(result) | {"scale": settings.scale * further}


def _detect(predictor: Predictor, sample: Sample, zoom: float = 1.0) -> Prediction:
    """In the sample's own pixels."""
    height, width = (round(zoom * side) for side in sample.shape)
    return next(predictor.detect([Resized(sample.resized((height, width)).image, sample.shape)]))


def _second(predictor: Predictor, sample: Sample) -> Prediction:
    """The detections in the mirror image, or failing that in an enlarged one, moved back."""
    if not predictor.recipe.input.flip:
        return _detect(predictor, sample, SECOND_ZOOM)
    mirrored = _detect(predictor, sample.flipped())
    return replace(mirrored, boxes=transforms.flip_boxes(mirrored.boxes, sample.shape[1]))


def _restyled(sample: Sample, style: Sample) -> Sample:
    ours, theirs = (stack_images([each.image], pad_to=1) for each in (sample, style))
    pixels = match_colours(ours, theirs, RestyleSettings.cells)[0]
    return replace(sample, image=pixels[:, : sample.shape[0], : sample.shape[1]])


def _tensors(found: Sequence[Prediction]) -> list[Detections]:
    return [Detections(*map(torch.from_numpy, (p.boxes, p.scores, p.labels))) for p in found]


def _with_rare_classes(source: Dataset, even: list[int]) -> list[int]:
    """The rows `even`, and more where those would leave out a rare class."""
    rows, objects = set(even), source.all_objects
    for label in range(len(source.classes)):
        holders = np.unique(source.owners[(objects.labels == label) & ~objects.crowd])
        if len(rows.intersection(holders.tolist())) < MIN_IMAGES_OF_A_CLASS:
            rows.update(holders[evenly_spaced(len(holders), MIN_IMAGES_OF_A_CLASS)].tolist())
    return sorted(rows)
