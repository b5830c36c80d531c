"""A run, prepared: its recipe, its data and the folder that records it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shiftdet.data.batches import note_thin_boxes
from shiftdet.data.dataset import Dataset, Domains
from shiftdet.data.domains import Locations, as_list, read_domains
from shiftdet.errors import ShiftdetError
from shiftdet.experiments.runs.folders import MANIFEST, RESCORED, claim, is_finished, read_manifest
from shiftdet.experiments.runs.identity import as_begun, recipe_identity
from shiftdet.experiments.terminal import say
from shiftdet.training import weights
from shiftdet.training.initial import describe_classes
from shiftdet.training.recipe import Recipe
from shiftdet.training.recipe_files import save_recipe

ROLES = ("source", "labelled", "target", "val")


@dataclass(frozen=True)
class Run:
    """All that a worker needs."""

    recipe: Recipe
    domains: Domains
    folder: Path  # absolute: workers do not start in the user's directory
    start: Path | None = None  # a checkpoint of another run to branch from
    until: int | None = None  # the step after which to pause
    oracle: bool = False  # its source is the target, with the target's labels

    def __post_init__(self) -> None:
        recipe = self.recipe.fitted_to(self.domains.source)
        if (self.folder / MANIFEST).exists():
            begun = as_begun(recipe, read_manifest(self.folder).identity)
            if begun != recipe and not self.finished:
                say(f"{self.folder} goes on without the settings that are newer than it.")
            recipe = begun
        object.__setattr__(self, "recipe", recipe)

    @property
    def datasets(self) -> dict[str, Dataset]:
        roles = {role: getattr(self.domains, role) for role in ROLES}
        return {role: dataset for role, dataset in roles.items() if dataset is not None}

    @property
    def identity(self) -> dict[str, Any]:
        """What decides the result. The number of workers and the files' locations do not."""
        data = {f"fingerprint.{role}": data.fingerprint for role, data in self.datasets.items()}
        return recipe_identity(self.recipe) | data

    @property
    def last_step(self) -> int:
        return self.until or self.recipe.total_steps

    @property
    def trained(self) -> bool:
        return (self.folder / weights.FILE_NAME).exists()

    @property
    def finished(self) -> bool:
        return is_finished(self.folder)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the run's folder, or refuse if it belongs to something else.

        Afterwards a finished run may be unfinished again, because it needs new scores.
        """
        selects = self.recipe.label_free.use == "select"  # among the weights that were evaluated
        harmless = RESCORED if selects else (*RESCORED, "evaluations")
        with claim(self.folder, "train", self.identity, harmless):
            if not self.finished:
                save_recipe(self.recipe, self.folder / "recipe.yaml")
            yield


def usable_workers(run: Run, workers: int) -> int:
    """Too many workers need a larger batch, which only a run that has not begun can take."""
    most = run.recipe.micro_batches
    if workers > most and (run.folder / MANIFEST).exists():
        say(f"This run began with a batch that {most} workers can divide, so it uses {most}.")
        return most
    run.recipe.check_workers(workers)
    return workers


def read_data(
    recipe: Recipe,
    source: Locations,
    target: Locations | None,
    val: Locations | None,
    labelled: Locations | None = None,
) -> Domains:
    """Read and check the data sets, and keep those that the recipe uses."""
    if recipe.needs_target and not as_list(target):
        raise ShiftdetError(
            f"{recipe.name} {'adapts to' if recipe.adapts else 'is scored on'} a target domain. "
            "Name its images with --target."
        )
    domains = with_notes(read_domains(source, target, val, recipe.data, labelled=labelled), recipe)
    if domains.target is not None and not recipe.needs_target:
        unused = f"{recipe.name} learns from labelled images alone, so the target is not used."
        return replace(domains, target=None, notes=(*domains.notes, unused))
    return domains


def with_notes(domains: Domains, recipe: Recipe) -> Domains:
    """Add what the user should know about this recipe on this data."""
    notes = [*domains.notes, *note_thin_boxes(domains.source, recipe.input)]
    if recipe.init:
        notes.append(describe_classes(recipe.init, domains.source.classes))
    return replace(domains, notes=tuple(notes))
