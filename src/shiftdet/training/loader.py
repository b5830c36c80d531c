"""Which images each worker gets in each step."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from shiftdet.adaptation.self_training.pseudo_labels import PseudoLabels, PseudoLabelSettings
from shiftdet.data.batches import Batch, Sampler, note_thin_boxes, prefetch
from shiftdet.data.crops import OVERVIEW_SIDE
from shiftdet.data.dataset import Domains
from shiftdet.settings import require
from shiftdet.training.labelling import pseudo_labels, target_to_train_on, with_labels
from shiftdet.training.model import MicroBatch, Model
from shiftdet.training.predictor import Predictor
from shiftdet.training.recipe import Recipe
from shiftdet.training.workers import Workers

SURVEYED_IMAGES = 128  # of each domain


class Loader:
    """Draws each micro-batch from the named streams that the run has.

    A micro-batch depends on the seed and its number alone, not on the worker that gets it.
    """

    def __init__(self, recipe: Recipe, domains: Domains, workers: Workers) -> None:
        self._recipe, self._workers, self._domains = recipe, workers, domains
        require(domains.target or not recipe.needs_target, f"{recipe.name} needs --target.")
        note_thin_boxes(domains.source, recipe.input)
        target = None
        if recipe.adapts and domains.target:
            target = target_to_train_on(recipe, domains.target, domains.source.classes, workers)
        datasets = {"source": domains.source, "target": target, "labelled": domains.labelled}
        pin = workers.device.type == "cuda"
        self._streams = {
            name: Sampler(data, recipe.input, recipe.batch.images_of(name), (recipe.seed, key), pin)
            for key, (name, data) in enumerate(datasets.items())
            if data is not None
        }

    def _numbers(self, step: int) -> range:
        return range(step * self._recipe.micro_batches, (step + 1) * self._recipe.micro_batches)

    def _load(self, step: int) -> list[MicroBatch]:
        return [
            MicroBatch(n, **{name: stream.batch(n) for name, stream in self._streams.items()})
            for n in self._workers.shard(self._numbers(step))
        ]

    def steps(self, steps: range) -> Iterator[list[MicroBatch]]:
        # With nothing to decode, a thread only takes the cores from the step, and slows it by 40%.
        if self._workers.device.type == "cpu" and self.fits_in_cache:
            return map(self._load, steps)
        return prefetch(self._load, steps, self._workers.loader_threads)

    def steps_with_pseudo_labels(
        self, steps: range, model: Model, predictor: Predictor
    ) -> Iterator[list[MicroBatch]]:
        """`steps`. If the term `pseudo_labels` starts among them, the target is labelled then."""
        total, name = self._recipe.total_steps, "pseudo_labels"
        before = bisect_left(steps, True, key=lambda n: name in model.acting_terms(n / total))
        yield from self.steps(steps[:before])
        if before == len(steps):
            return
        term, settings, target = model.terms[name], self._recipe.terms[name], self._domains.target
        assert isinstance(term, PseudoLabels) and isinstance(settings, PseudoLabelSettings)
        assert target is not None
        term.labels = term.labels or pseudo_labels(settings, predictor, target, self._workers)
        labelled = with_labels(target, term.labels, predictor.classes)
        # Balancing and pasting favour the rarest class, whose labels are the most often wrong.
        plain, old = replace(self._recipe.input, balance=0.0, paste=0), self._streams["target"]
        old.reader.forget()
        self._streams["target"] = replace(old, dataset=labelled, settings=plain)
        yield from self.steps(steps[before:])

    def survey(self) -> list[list[Batch]]:
        """The run's first images of each domain, each once and without jitter, on the device."""
        steady, domains = replace(self._recipe.input, jitter=(1.0, 1.0)), []
        count = SURVEYED_IMAGES
        if steady.crop:  # a training crop shows too little
            steady = replace(
                steady, crop=OVERVIEW_SIDE // 2, crops_per_image=1, paste=0, object_crops=0
            )
            count = min(count, 2 * self._recipe.label_free.images)
        for name in ("source", "target"):
            single = replace(self._streams[name], settings=steady, images=1)
            numbers = range(count if steady.crop else min(count, len(single.dataset)))
            domains.append([single.batch(number).to(self._workers.device) for number in numbers])
        return domains

    @property
    def fits_in_cache(self) -> bool:
        return all(stream.reader.fits_in_cache for stream in self._streams.values())

    def images_per_step(self) -> int:
        return self._recipe.micro_batches * sum(s.images for s in self._streams.values())

    def file_names(self, step: int) -> list[str]:
        return [
            stream.dataset.file_name(index)
            for stream in self._streams.values()
            for number in self._numbers(step)
            for index in stream.indices(number)
        ]
