"""Which images each worker gets in each step."""

from collections.abc import Iterator
from dataclasses import replace

from shiftdet.data.batches import Batch, Sampler, prefetch
from shiftdet.data.dataset import Dataset, Domains
from shiftdet.settings import require
from shiftdet.training.model import MicroBatch
from shiftdet.training.recipe import Recipe
from shiftdet.training.workers import Workers

SURVEYED_IMAGES = 128  # of each domain


class Feed:
    """A micro-batch depends on the seed and its number alone, not on the worker that gets it."""

    def __init__(self, recipe: Recipe, domains: Domains, workers: Workers) -> None:
        self._recipe, self._workers = recipe, workers
        self._source, self._target = self._sampler(domains.source, stream=0), None
        require(domains.target or not recipe.needs_target, f"{recipe.name} needs --target.")
        if recipe.adapts:
            assert domains.target is not None
            self._target = self._sampler(domains.target.without_labels(), stream=1)

    def _sampler(self, dataset: Dataset, stream: int) -> Sampler:
        recipe, pin = self._recipe, self._workers.device.type == "cuda"
        return Sampler(dataset, recipe.input, recipe.batch.images, (recipe.seed, stream), pin)

    def _numbers(self, step: int) -> range:
        return range(step * self._recipe.micro_batches, (step + 1) * self._recipe.micro_batches)

    def _load(self, step: int) -> list[MicroBatch]:
        return [
            MicroBatch(n, self._source.batch(n), self._target.batch(n) if self._target else None)
            for n in self._workers.share(self._numbers(step))
        ]

    def steps(self, steps: range) -> Iterator[list[MicroBatch]]:
        return prefetch(self._load, steps, self._workers.loader_threads)

    def survey(self) -> list[list[Batch]]:
        """The run's first images of each domain, each once and without jitter, on the device."""
        steady, domains = replace(self._recipe.input, jitter=(1.0, 1.0)), []
        for sampler in filter(None, (self._source, self._target)):
            single = replace(sampler, settings=steady, images=1)
            numbers = range(min(SURVEYED_IMAGES, len(sampler.dataset)))
            domains.append([single.batch(number).to(self._workers.device) for number in numbers])
        return domains

    def images_per_step(self) -> int:
        domains = 1 if self._target is None else 2
        return domains * self._recipe.micro_batches * self._recipe.batch.images

    def file_names(self, step: int) -> list[str]:
        return [
            sampler.dataset.file_name(index)
            for sampler in filter(None, (self._source, self._target))
            for number in self._numbers(step)
            for index in sampler.indices(number)
        ]
