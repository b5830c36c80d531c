"""Sending a run to a Ray worker, with the user's own code that it needs."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import ray

from shiftdet.experiments.process import importing
from shiftdet.plugins import LOADED
from shiftdet.settings import sections_of

if TYPE_CHECKING:
    from shiftdet.experiments.runs.run import Run


class Parcel:
    """A run in Ray's object store. It needs no runtime environment, so it works on any Ray.

    A plug-in's classes are made again from its text. Those of a script are pickled by value.
    """

    def __init__(self, run: Run) -> None:
        classes = {type(section) for section in sections_of(run.recipe)}
        rule = run.recipe.cagrad.rule
        for cls in classes:  # msgspec caches a parser on each, which cannot be pickled
            with suppress(AttributeError):
                delattr(cls, "__msgspec_cache__")
        entries = [
            {key: part for key, part in each.items() if part in classes or key == rule}
            for each in _registries()
        ]
        self._stored = ray.put((list(LOADED.values()), ray.cloudpickle.dumps((run, entries))))

    def open(self) -> Run:
        plugins, pickled = ray.get(self._stored)
        with importing():  # this is what loads the model code
            for plugin in plugins:
                plugin.load()
            run, entries = ray.cloudpickle.loads(pickled)
        for registry, sent in zip(_registries(), entries, strict=True):
            registry.update(sent)  # the report reopens the weights file, which names its parts
        return run


def _registries() -> list[dict[str, Any]]:
    # Here, because Ray Train's controller passes a parcel on and needs no model code.
    from shiftdet.adaptation.catalogue import TERMS
    from shiftdet.detectors.catalogue import BACKBONES, DETECTORS
    from shiftdet.training.optimization.cagrad import RULES

    return [TERMS, DETECTORS, BACKBONES, RULES]
