"""The interface between a method and the training step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar

from torch import Tensor, nn

from shiftdet.data.batches import Batch, Targets
from shiftdet.detectors.detector import Detector, DetectorSettings
from shiftdet.detectors.structures import Features, Instances


class View:
    """What a detector sees in one batch. Each part is computed when first read, and only once."""

    def __init__(self, detector: Detector, batch: Batch) -> None:
        self.detector = detector
        self.batch = batch
        self.extract: Callable[[], Features] = partial(detector.features, batch)

    @cached_property
    def features(self) -> Features:
        return self.extract()

    @cached_property
    def outputs(self) -> Any:
        """The raw outputs of the detector's heads; their type depends on the detector."""
        return self.detector.heads(self.features, self.batch.targets)

    @cached_property
    def instances(self) -> Instances:
        return self.detector.instances(self.outputs)

    def losses(self) -> dict[str, Tensor]:
        assert self.batch.targets is not None, "Only a labelled batch has supervised losses."
        return self.detector.losses(self.outputs, self.batch.targets)


@dataclass
class Seen:
    """One micro-batch of both domains. The target has no labels."""

    source: View
    target: View
    plain_source: Batch  # before any `augment` that changes pixels alone
    plain_target: Batch
    progress: float  # the fraction of the run that is done
    terms: Mapping[str, Term]
    shared: dict[str, Any] = field(default_factory=dict)  # results that a term leaves for the next
    model_labels: Targets | None = None  # of the target, for `labeller` and `pseudo_labels`

    @property
    def views(self) -> tuple[View, View]:
        return self.source, self.target


@dataclass
class Losses:
    """Weighted scalar losses by name, split into the two tasks, and metrics to log."""

    detection: dict[str, Tensor] = field(default_factory=dict)  # fit labels or pseudo-labels
    alignment: dict[str, Tensor] = field(default_factory=dict)  # all others
    figures: dict[str, Tensor] = field(default_factory=dict)

    def add(self, other: Losses) -> None:
        repeated = {*self.detection, *self.alignment} & {*other.detection, *other.alignment}
        if repeated:
            raise ValueError(f"Two terms return a loss of the same name: {sorted(repeated)}.")
        self.detection |= other.detection
        self.alignment |= other.alignment
        self.figures |= other.figures

    def logged(self) -> dict[str, Tensor]:
        """Every value, by its name in the run's history."""
        named = {f"loss/{name}": loss for name, loss in (self.detection | self.alignment).items()}
        return {name: value.detach().float() for name, value in (named | self.figures).items()}


class Term(nn.Module):
    """A part of a method. It is trained and checkpointed, but is not in the weights file.

    Any module in it may set `lr_factor` to learn faster or slower than the rest.
    """

    def forward(self, seen: Seen) -> Losses:
        """The term's losses in one micro-batch."""
        return Losses()

    def augment(self, source: Batch, target: Batch | None) -> tuple[Batch, Batch | None]:
        """Change a micro-batch's images before the detector sees them.

        Target boxes must stay. To move the source's, return it with a new `targets`. A term that
        does not read the target also gets the labelled target images, as a `source`.
        """
        return source, target

    def survey(self, detector: Detector, source: Sequence[Batch], target: Sequence[Batch]) -> None:
        """Measure the domains, once, as the term starts. Every worker gets the same batches."""

    def figures(self) -> dict[str, float]:
        """Metrics of the term's own state, to log."""
        return {}

    def before_step(self, detector: Detector, progress: float) -> None:
        """Update state that no gradient trains, such as a copy of the detector."""

    def after_step(self, detector: Detector, progress: float) -> None:
        """The same, once the step has changed the detector."""

    def overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Term, hook)


@dataclass(frozen=True, kw_only=True)
class TermSettings(ABC):
    detectors: ClassVar[tuple[str, ...] | None] = None  # the types it runs on; None for all
    requires: ClassVar[tuple[str, ...]] = ()  # parts that the detector must list in its `offers`
    needs: ClassVar[tuple[str, ...]] = ()  # terms that must come before it
    precedes: ClassVar[tuple[str, ...]] = ()  # terms that, if listed, must come after it
    reads_target: ClassVar[bool] = True
    aligns: ClassVar[bool] = True  # it has an alignment loss, and so work for CAGrad

    start: float = 0.0  # the fraction of the run after which the term acts

    @abstractmethod
    def build(self, detector: Detector) -> Term: ...

    @classmethod
    def runs_on(cls, detector: DetectorSettings | type[DetectorSettings]) -> bool:
        is_listed = cls.detectors is None or detector.type in cls.detectors
        return is_listed and set(cls.requires) <= set(detector.offers)


@dataclass(frozen=True, kw_only=True)
class ExtendingSettings(TermSettings):
    """For a term that changes the detector's forward pass, and so inference too."""

    @abstractmethod
    def extend(self, detector: Detector) -> None:
        """Add to the detector or wrap a stage of it. What is added goes into the weights file."""
