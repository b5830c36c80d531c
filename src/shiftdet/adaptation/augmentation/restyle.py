"""Source images in the target's colours: each takes the statistics of a target image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2.functional import rgb_to_grayscale

from shiftdet.adaptation.term import Term, TermSettings
from shiftdet.data.batches import Batch
from shiftdet.detectors.detector import Detector
from shiftdet.detectors.structures import FeatureMap
from shiftdet.settings import require_fractions, require_positive

MIN_DEVIATION = 4.0  # grey levels; keeps the noise of a flat region from being blown up
UNSEEN = 2.0  # grey levels; a smaller shift counts for little, even if the source never varies


@dataclass(frozen=True, kw_only=True)
class RestyleSettings(TermSettings):
    """Shows the source's images in the target's colours."""

    aligns: ClassVar[bool] = False
    precedes: ClassVar[tuple[str, ...]] = ("strong",)  # or it would undo the colour jitter

    share: float = 0.8  # the fraction of the source's images that are restyled
    # Haze and glare depend on the place in the image, so half of the batches are matched in this
    # many cells along each side. The rest are matched as a whole, which keeps an object's contrast.
    cells: int = 4
    # Nothing is restyled unless the target's images lie this many times as far from the source's
    # usual look as the source's own do. 0 always restyles.
    least_shift: float = 0.0

    def __post_init__(self) -> None:
        require_fractions(self, "restyle", "share")
        require_positive(self, "restyle", "cells")

    def build(self, detector: Detector) -> Term:
        return RestyleIfShifted(self) if self.least_shift else Restyle(self)


class Restyle(Term):
    def __init__(self, settings: RestyleSettings) -> None:
        super().__init__()
        self.settings = settings

    def augment(self, source: Batch, target: Batch | None) -> tuple[Batch, Batch | None]:
        assert target is not None
        restyled = match_colours(source, target, self.settings.cells if torch.rand(()) < 0.5 else 1)
        chosen = torch.rand(len(restyled), 1, 1, 1, device=restyled.device) < self.settings.share
        return replace(source, pixels=torch.where(chosen, restyled, source.pixels)), target


class RestyleIfShifted(Restyle):
    """Where the domains look alike, restyling only blurs the line between objects and ground."""

    def __init__(self, settings: RestyleSettings) -> None:
        super().__init__(settings)
        self.shift = settings.least_shift  # so a step that is only timed does the work too

    def survey(self, detector: Detector, source: Sequence[Batch], target: Sequence[Batch]) -> None:
        with torch.autocast(source[0].pixels.device.type, enabled=False):
            ours, theirs = (torch.cat([*map(self._looks, b)]) for b in (source, target))
        own, other = ((looks - ours.mean(dim=0)).square().mean(dim=0) for looks in (ours, theirs))
        self.shift = float(((other + UNSEEN**2) / (own + UNSEEN**2)).max().sqrt())

    def _looks(self, batch: Batch) -> Tensor:
        """[B, 8]: the mean and the local contrast of each channel, and of the colourfulness."""
        least, most = batch.pixels.aminmax(dim=1, keepdim=True)
        channels = torch.cat([batch.pixels, most - least], dim=1)
        mean, deviation = _moments(channels, *_cell_weights(batch, self.settings.cells))
        # On this scale, a tenth more contrast counts as much as two grey levels.
        return torch.cat([mean, 20 * deviation.log()], dim=1).mean(dim=(2, 3))

    def augment(self, source: Batch, target: Batch | None) -> tuple[Batch, Batch | None]:
        if self.shift < self.settings.least_shift:
            return source, target
        return super().augment(source, target)

    def figures(self) -> dict[str, float]:
        return {"restyle/shift": self.shift}

    def get_extra_state(self) -> float:
        return self.shift

    def set_extra_state(self, state: float) -> None:
        self.shift = state


def match_colours(source: Batch, target: Batch, cells: int) -> Tensor:
    """The source's pixels, with each channel's local mean and deviation those of the target."""
    if len(target.sizes) != len(source.sizes):  # the target's images take turns
        turns = torch.arange(len(source.sizes), device=source.sizes.device) % len(target.sizes)
        target = Batch(target.pixels[turns], target.sizes[turns])
    # No gain or offset takes the colour out, as a monochrome or thermal camera does.
    is_grey = (target.pixels == target.pixels[:, :1]).flatten(1).all(dim=1).view(-1, 1, 1, 1)
    pixels = torch.where(is_grey, rgb_to_grayscale(source.pixels), source.pixels)
    rows, columns = _cell_weights(source, cells)
    mean, deviation = _moments(pixels, rows, columns)
    new_mean, new_deviation = _moments(target.pixels, *_cell_weights(target, cells))
    gain = new_deviation / deviation
    on_image = FeatureMap(source.pixels, 1).on_image(source.sizes).view_as(source.pixels[:, :1])
    gain, offset = (rows.mT @ grid @ columns for grid in (gain, new_mean - gain * mean))
    matched = offset.addcmul_(gain, pixels).round_().clamp_(0, 255).byte()
    return torch.where(
        on_image, matched.contiguous(memory_format=torch.channels_last), source.pixels
    )


def _moments(pixels: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's mean and deviation, [B, channels, cells, cells]."""
    rows, columns = (F.normalize(w, p=1, dim=-1) for w in weights)
    values = pixels.contiguous().float()
    mean, square = (rows @ power @ columns.mT for power in (values, values.square()))
    return mean, ((square - mean.square()).clamp(min=0) + MIN_DEVIATION**2).sqrt()


def _cell_weights(batch: Batch, cells: int) -> list[Tensor]:
    """How much each row, and each column, belongs to each cell: [B, 1, cells, length].

    The cells overlap as in linear interpolation, and padding belongs to none.
    """
    weights, device = [], batch.sizes.device
    for length, extent in zip(batch.pixels.shape[2:], batch.sizes.flip(1).T, strict=True):
        edge, extent = torch.arange(length, device=device), extent[:, None, None, None]
        cell = torch.arange(cells, device=device)[:, None]
        apart = ((edge + 0.5) / extent * cells - 0.5).clamp(0, cells - 1) - cell
        weights.append((1 - apart.abs()).clamp(min=0) * (edge < extent))
    return weights
