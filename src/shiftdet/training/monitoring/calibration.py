"""Giving a trained model its thresholds. The validation data has no part in it."""

from dataclasses import replace

from shiftdet.data.dataset import Dataset, Domains, evenly_spaced
from shiftdet.evaluation import thresholds
from shiftdet.evaluation.predictions import Prediction
from shiftdet.training.predictor import Predictor
from shiftdet.training.workers import Workers


def calibrated(predictor: Predictor, domains: Domains, workers: Workers) -> Predictor:
    """Every worker calls it. A run without a target takes the thresholds from its source."""

    count = min(thresholds.MOST_IMAGES, predictor.recipe.label_free.images)

    def sample(dataset: Dataset) -> tuple[list[int], list[Prediction]]:
        rows = evenly_spaced(len(dataset), count)
        return rows, workers.unshard(list(predictor.predict(dataset, workers.shard(rows))))

    predictor = replace(predictor, thresholds=())
    labelled = domains.labelled or (None if domains.target else domains.source)
    rows, found = sample(domains.target or labelled or domains.source)
    chosen = thresholds.without_labels(found, len(predictor.classes))
    if labelled:
        rows, found = sample(labelled) if domains.target else (rows, found)
        chosen = thresholds.from_labels([labelled.objects(row) for row in rows], found, chosen)
    return replace(predictor, thresholds=chosen)
