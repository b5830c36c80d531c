"""A detector and its loss terms, built from a recipe."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import nn

from shiftdet.adaptation.self_training.ema import Ema
from shiftdet.adaptation.self_training.labeller import LabellerSettings
from shiftdet.adaptation.term import ExtendingSettings, Losses, Seen, Term, View
from shiftdet.data.batches import Batch, Targets
from shiftdet.detectors.backbones.convolutional import LEAST_NORM_BATCH, ConvSettings
from shiftdet.detectors.detector import Detector
from shiftdet.settings import require
from shiftdet.training.initial import load_initial
from shiftdet.training.recipe import Precision, Recipe


@dataclass(frozen=True)
class MicroBatch:
    number: int  # its place among all micro-batches of the run, which fixes its randomness
    source: Batch
    target: Batch | None = None  # its `targets`, if any, are a model's
    labelled: Batch | None = None  # target images with labels

    def to(self, device: torch.device) -> MicroBatch:
        target, labelled = (batch and batch.to(device) for batch in (self.target, self.labelled))
        return MicroBatch(self.number, self.source.to(device), target, labelled)


@dataclass(frozen=True)
class Augmented:
    views: dict[str, View]  # by stream
    plain: MicroBatch  # before any augmentation that changes pixels alone
    model_labels: Targets | None  # of the target


class Model(nn.Module):
    def __init__(self, recipe: Recipe, classes: Sequence[str] | int) -> None:
        """The same recipe gives the same initial weights, so workers need not exchange them.

        `classes` are names, or just their number if the recipe has no `init`.
        """
        super().__init__()
        torch.manual_seed(recipe.seed)
        self.recipe = recipe
        build = partial(build_detector, recipe, pretrained=not recipe.init)
        self.detector = build(classes if isinstance(classes, int) else len(classes))
        if recipe.init:
            assert not isinstance(classes, int), "`init` matches the classes by name."
            load_initial(self.detector, recipe.init, classes, build)
        built = {name: settings.build(self.detector) for name, settings in recipe.terms.items()}
        self.terms = nn.ModuleDict(built)
        self._terms: dict[str, Term] = built
        for name, term in built.items():
            require(
                recipe.adapts or not (term.overrides("forward") or term.overrides("survey")),
                f"The term {name!r} has a `forward` or a `survey`, and those take both domains. "
                "Leave `reads_target` true in its settings.",
            )

    @property
    def result(self) -> Detector:
        """The detector to score and save: the moving average, if the recipe has one."""
        average = self._terms.get("average")
        return average.detector if isinstance(average, Ema) else self.detector

    def acting_terms(self, progress: float) -> dict[str, Term]:
        """The terms that have started, and whose needed terms have too."""
        acting: dict[str, Term] = {}
        for name, settings in self.recipe.terms.items():
            if progress >= settings.start and acting.keys() >= set(settings.needs):
                acting[name] = self._terms[name]
        return acting

    def train_at(self, progress: float) -> dict[str, Term]:
        """Get ready for a step, and return its `acting_terms`.

        Batch norms keep their statistics if a micro-batch is too small to give new ones. So they
        do once a term shows them the target: each domain would be normalised by its own statistics
        in training, and by a blend of the two in prediction.
        """
        terms, backbone = self.train().acting_terms(progress), self.recipe.detector.backbone
        sees_target = any(term.overrides("forward") for term in terms.values())
        if isinstance(backbone, ConvSettings) and backbone.train_norms:
            is_live = not sees_target and self.recipe.batch.images >= LEAST_NORM_BATCH
            self.detector.backbone.train(is_live)
        return terms

    def forward(
        self, source: Batch, target: Batch | None, progress: float, labelled: Batch | None = None
    ) -> Losses:
        return self.losses(
            self.augment(MicroBatch(0, source, target, labelled), progress), progress
        )

    def augment(self, batch: MicroBatch, progress: float) -> Augmented:
        source, labelled = batch.source, batch.labelled
        target = batch.target and replace(batch.target, targets=None)
        plain = replace(batch, target=target)
        with torch.autocast(source.pixels.device.type, enabled=False):
            for name, term in self.acting_terms(progress).items():
                source, target = term.augment(source, target)
                if source.targets is not plain.source.targets:  # the two must share their geometry
                    plain = replace(plain, source=source)
                # These look like the target already, so only the general augmentations apply.
                if labelled and not self.recipe.terms[name].reads_target:
                    labelled, _ = term.augment(labelled, None)
        # Each stream passes through the backbone alone, so the detection backward skips the target.
        streams = {"source": source, "target": target, "labelled": labelled}
        views = {name: View(self.detector, images) for name, images in streams.items() if images}
        return Augmented(views, plain, batch.target.targets if batch.target else None)

    def losses(self, augmented: Augmented, progress: float) -> Losses:
        views, plain, terms = augmented.views, augmented.plain, self.acting_terms(progress)
        losses = Losses(detection=views["source"].losses())
        if plain.target is not None:
            domains = views["source"], views["target"], plain.source, plain.target
            seen = Seen(*domains, progress, terms, model_labels=augmented.model_labels)
            for term in terms.values():
                losses.add(term(seen))
        if "labelled" in views:
            named = {f"labelled_{name}": loss for name, loss in views["labelled"].losses().items()}
            losses.add(Losses(detection=named))
        return losses


def build_detector(recipe: Recipe, classes: int, *, pretrained: bool = True) -> Detector:
    """All that inference needs. Without `pretrained`, nothing is downloaded or read."""
    backbone = recipe.detector.backbone.build(pretrained)
    detector = recipe.detector.build(backbone, classes, recipe.input.size)
    backbone.hidden_layers = ()  # VGG's are 480 MB, and the detector has taken what it needs
    for settings in recipe.terms.values():
        if isinstance(settings, ExtendingSettings):
            settings.extend(detector)
    return detector


def fetch_pretrained(recipes: Iterable[Recipe]) -> None:
    """Download the initial weights if need be, and fail early if they or a term do not fit."""
    recipes = list(recipes)
    for settings in (term for recipe in recipes for term in recipe.terms.values()):
        if isinstance(settings, LabellerSettings):
            settings.model()
    with torch.random.fork_rng(devices=[]):
        for recipe in {
            (r.init, r.detector.backbone, r.networks, *r.terms): r for r in recipes
        }.values():
            Model(recipe, classes=["any"])


def place(module: nn.Module, device: torch.device) -> None:
    module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def uses_bf16(precision: Precision, device: torch.device, *, predicting: bool = False) -> bool:
    """A model's "bf16" was chosen for the device that trained it, and binds no other."""
    is_forced = precision == "bf16" and not predicting
    return is_forced or (precision != "fp32" and _has_bf16(device))


@cache
def _has_bf16(device: torch.device) -> bool:
    """Whether bfloat16 is native. Where it is emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
