"""The recipes that `adapt` tries. They differ only in what they do after a shared burn-in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from shiftdet.adaptation.catalogue import TERMS
from shiftdet.adaptation.term import ExtendingSettings, TermSettings
from shiftdet.data.dataset import DataSettings
from shiftdet.detectors.dense.detector import DenseSettings
from shiftdet.settings import flatten, merge, require
from shiftdet.training.recipe import Recipe
from shiftdet.training.recipe_files import init_settings, load_recipe, require_terms_used

# The source-only model, and then the adapting ones: the slowest first, so that it starts first.
PLANNED = ("source_only_dense", "steered_dense")
# What each of them goes on as, if it wins the trial. The label-free score cannot see what
# self-training gains, so that is not put to a trial.
SEQUELS = {"source_only_dense": "self_trained_dense", "steered_dense": "steered_self_trained_dense"}
SELF_TRAINING_STEPS = 1000  # a shorter run gains more from further steps than from its own labels
WITH_PRESET = ("source_only_strong", "steered_teacher_fcos", "teacher_fcos", "steered_fcos")
PLANNED_BASE = "small"  # the preset that supplies what a plan leaves open
LEAST_STEPS = 3  # one for each stage


@dataclass(frozen=True)
class Request:
    """What the user asked for."""

    preset: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # they win over the plan's
    further: Sequence[str | Path] = ()  # candidates
    minutes: float | None = None  # None if the preset or the user sets the schedule

    def __post_init__(self) -> None:
        for key in ("terms", "cagrad", "evaluations", "name"):
            require(
                key not in merge({}, self.settings),
                f"`adapt` does not take the setting {key!r}. "
                "Give --candidate a recipe file with the terms and the gradient rule you want.",
            )

    def sets(self, *keys: str) -> bool:
        return not flatten(merge({}, self.settings)).keys().isdisjoint(keys)

    @property
    def is_sized(self) -> bool:
        """Whether the user has chosen the resolution, directly or with a preset."""
        return bool(self.preset) or self.sets("input.size", "input.scale")

    @property
    def self_training_steps(self) -> int:
        """The shortest schedule that self-trains. A user who sets the term up wants it in any."""
        return 0 if "pseudo_labels" in self._of_terms else SELF_TRAINING_STEPS

    def fair(self, planned: Mapping[str, Any] | None = None, stored: Path | None = None) -> Recipe:
        """The source-only recipe: the user's settings, over a new plan or a `stored` one."""
        changes = merge({}, self.settings)
        usual = {"evaluations": 3 if self.preset else 1, "label_free.use": "select"}
        if self.sets("input.size"):
            changes["input"].setdefault("scale", 0)  # which would otherwise decide the size
        if "init" in changes:
            usual["detector.type"] = init_settings(changes["init"])["detector"]["type"]
        planned = merge(merge({}, usual), planned or {})
        if self.sets("detector.backbone.type", "detector.backbone.taps"):
            detector = planned.get("detector", {})
            for key in ("merged_stages", "levels"):  # they belong to the planned backbone
                detector.pop(key, None)
            for key in ("type", "name", "taps", "strides"):
                detector.get("backbone", {}).pop(key, None)
        name = (WITH_PRESET if self.preset else PLANNED)[0]
        model = stored or name
        fair = load_recipe(model, self.preset or PLANNED_BASE, merge(planned, changes), shared=True)
        require(fair.total_steps >= LEAST_STEPS, f"`adapt` needs {LEAST_STEPS} steps or more.")
        require(fair.label_free.use != "never", "`adapt` chooses by the label-free score.")
        return replace(fair, name=name.replace(DenseSettings.type, fair.detector.type))

    def candidates(self, fair: Recipe) -> list[Recipe]:
        """Each brings its terms and its gradient rule. All else is `fair`'s, so that a gain is
        adaptation's own. A term's settings go to the candidates that have the term."""
        bundled = (WITH_PRESET if self.preset else PLANNED)[1:]
        models = dict.fromkeys([*self.further, *bundled])
        recipes = [self._branch(fair, model, is_bundled=model in bundled) for model in models]
        sequels = self.sequels(fair).values()
        require_terms_used(self._of_terms, [*recipes, *sequels])
        names = [recipe.name for recipe in (fair, *recipes)]
        for name in names:
            is_new = all(name != sequel.name for sequel in sequels)
            require(is_new, f"`adapt` already ends with {name}. Drop that candidate, or rename it.")
            require(names.count(name) == 1, f"Two candidates are named {name}. Rename or drop one.")
            is_plain = Path(name).name == name != ".."
            require(is_plain, f"The candidate's name {name!r} is no folder name.")
        return recipes

    def sequels(self, fair: Recipe) -> dict[str, Recipe]:
        """By the name of the candidate that each continues."""
        if self.preset or fair.total_steps < self.self_training_steps:
            return {}
        trial, sequels = Stages.of(self).ends(fair)[1] / fair.total_steps, {}
        for model, sequel in SEQUELS.items():
            tried = fair if model == PLANNED[0] else self._branch(fair, model, is_bundled=True)
            own = load_recipe(sequel, fair.preset, self._of_terms, shared=True)
            terms = {name: _not_before(trial, term) for name, term in own.terms.items()}
            name = _named_for(fair, own)
            sequels[tried.name] = replace(tried, name=name, terms={**terms, **tried.terms})
        return sequels

    @property
    def _of_terms(self) -> dict[str, Any]:
        return {key: value for key, value in merge({}, self.settings).items() if key in TERMS}

    def _branch(self, fair: Recipe, model: str | Path, *, is_bundled: bool) -> Recipe:
        own, stages = load_recipe(model, fair.preset, self._of_terms, shared=True), Stages.of(self)
        require(
            own.data in (DataSettings(), fair.data),
            f"The candidate {own.name} has 'data' settings, and all candidates must learn the "
            "same classes. Give those settings with --set instead.",
        )
        # So `train` with the candidate's recipe.yaml gives the same model from scratch.
        burn_in, terms = stages.ends(fair)[0] / fair.total_steps, {}
        for name, term in own.terms.items():
            require(
                not isinstance(term, ExtendingSettings),
                f"{own.name} cannot branch from the burn-in, "
                f"because {name!r} changes the detector.",
            )
            # Where only the winner goes on, a term that started after the trial would not be tried.
            terms[name] = _not_before(
                burn_in, term if stages.finishes_fair else replace(term, start=0)
            )
        name = _named_for(fair, own) if is_bundled else own.name
        return replace(fair, name=name, terms={**terms, **fair.terms}, cagrad=own.cagrad)


def _not_before(progress: float, term: TermSettings) -> TermSettings:
    return replace(term, start=max(term.start, progress))


def _named_for(fair: Recipe, bundled: Recipe) -> str:
    return bundled.name.replace(bundled.detector.type, fair.detector.type)


@dataclass(frozen=True)
class Stages:
    """The fractions of the schedule at which the burn-in and the trial of all candidates end."""

    burn_in: float
    trial: float
    finishes_fair: bool  # whether source-only and the near-best go on beside the leader
    tries_sizing: bool

    @classmethod
    def of(cls, request: Request) -> Self:
        if request.preset:
            return cls(1 / 3, 2 / 3, finishes_fair=True, tries_sizing=False)
        return cls(0.15, 0.3, finishes_fair=False, tries_sizing=not request.is_sized)

    def ends(self, recipe: Recipe) -> tuple[int, int]:
        burn_in, trial = (
            math.ceil(round(recipe.total_steps * f, 6)) for f in (self.burn_in, self.trial)
        )
        return burn_in, max(trial, burn_in + 1)
