"""Running a detector on the views that the label-free score compares."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from shiftdet.adaptation.restyle import RestyleSettings, match_colours
from shiftdet.data import transforms
from shiftdet.data.batches import prefetch, read_resized, stack_images
from shiftdet.data.dataset import Dataset, evenly_spaced
from shiftdet.evaluation.label_free import TargetScore, target_score
from shiftdet.evaluation.predictions import Prediction
from shiftdet.training.predictor import Predictor
from shiftdet.training.workers import Workers

MIN_IMAGES_OF_A_CLASS = 4


def score_on_target(
    predictor: Predictor, source: Dataset, target: Dataset, workers: Workers, images: int
) -> TargetScore:
    """Every model of a pair is scored on the same images, about `images` of each domain."""
    settings = predictor.recipe.input
    sources, targets = _source_rows(source, images), evenly_spaced(len(target), images)

    def load(dataset: Dataset, row: int) -> Tensor:
        return read_resized(dataset, row, settings.size, settings)

    def restyle(place: int) -> Tensor:
        pair = load(source, sources[place]), load(target, targets[place % len(targets)])
        ours, theirs = (stack_images([image], pad_to=1) for image in pair)
        _, height, width = pair[0].shape
        return match_colours(ours, theirs, RestyleSettings.cells)[0, :, :height, :width]

    def both_views(image: Tensor) -> tuple[Prediction, Prediction]:
        mirrored = predictor.predict_image(image.flip(-1))
        boxes = transforms.flip(image, mirrored.boxes)[1]
        return predictor.predict_image(image), replace(mirrored, boxes=boxes)

    threads = workers.loader_threads
    mine = workers.share(range(len(sources)))
    restyled = []
    for place, image in zip(mine, prefetch(restyle, mine, threads), strict=True):
        found = predictor.predict_image(image)
        boxes = transforms.rescale_boxes(found.boxes, image.shape[1:], source.size(sources[place]))
        restyled.append(replace(found, boxes=boxes))
    loaded = prefetch(lambda row: load(target, row), workers.share(targets), threads)
    plain, mirrored = zip(*workers.unshare([*map(both_views, loaded)]), strict=True)
    truths = [source.objects(row) for row in sources]
    return target_score(truths, workers.unshare(restyled), plain, mirrored, predictor.classes)


def _source_rows(source: Dataset, count: int) -> list[int]:
    """Evenly spaced images, and more where those would leave out a rare class."""
    rows, objects = set(evenly_spaced(len(source), count)), source.all_objects
    for label in range(len(source.classes)):
        holders = np.unique(source.owners[(objects.labels == label) & ~objects.crowd])
        if len(rows.intersection(holders.tolist())) < MIN_IMAGES_OF_A_CLASS:
            rows.update(holders[evenly_spaced(len(holders), MIN_IMAGES_OF_A_CLASS)].tolist())
    return sorted(rows)
