"""What passes between a detector's parts, and what it shows to loss terms.

Boxes are x1, y1, x2, y2 in input pixels. B is the number of images and K of classes. Shapes never
depend on a tensor's values: rows are masked instead, so a training step need not wait for a GPU.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shiftdet.data.batches import MIN_BOX_SIDE, Targets


@dataclass(frozen=True)
class MapShape:
    channels: int
    stride: int


@dataclass(frozen=True)
class FeatureMap:
    values: Tensor  # [B, C, H, W]
    stride: int

    def centres(self) -> Tensor:
        """[H * W, 2] x and y of each location, row by row."""
        rows, columns = (
            (torch.arange(length, device=self.values.device) + 0.5) * self.stride
            for length in self.values.shape[-2:]
        )
        return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1).flatten(0, 1)

    def on_image(self, sizes: Tensor) -> Tensor:
        """[B, H * W] whether a location covers some of its image, and not padding alone."""
        return (self.centres() - self.stride / 2 < sizes[:, None]).all(dim=-1)


@dataclass(frozen=True)
class Features:
    stages: list[FeatureMap]  # the backbone's taps, shallow to deep
    levels: list[FeatureMap]  # what the heads read, fine to coarse
    sizes: Tensor  # [B, 2] width and height of each image without its padding
    extras: Mapping[str, Any] = field(default_factory=dict)  # from a term's wrapper of a stage


@dataclass(frozen=True)
class Instances:
    """A detector's N candidate objects in each image: its RoIs, locations or queries."""

    features: Tensor  # [B, N, D]
    boxes: Tensor  # [B, N, 4] without gradient
    scores: Tensor  # [B, N, K] class probabilities without gradient
    valid: Tensor  # [B, N]
    labels: Tensor | None  # [B, N] the assigned class, K for background; None without targets


@dataclass(frozen=True)
class Detections:
    """Scored boxes: [N, ...] for one image, [B, N, ...] for a batch."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor

    def __getitem__(self, index: Any) -> Detections:
        return Detections(self.boxes[index], self.scores[index], self.labels[index])


def flatten_map(values: Tensor) -> Tensor:
    """[B, C, H, W] as [B, H * W, C], which is free for channels-last maps."""
    return values.permute(0, 2, 3, 1).flatten(1, 2)


def take(values: Tensor, indices: Tensor) -> Tensor:
    """Rows `indices` [B, S] of `values` [B, N, ...]."""
    trailing = values.shape[2:]
    spread = indices.view(*indices.shape, *[1] * len(trailing)).expand(*indices.shape, *trailing)
    return values.gather(1, spread)


def at_most(count: int, length: int) -> int:
    """`min`, which an exported graph computes anew for each size of image."""
    return torch.sym_min(count, length)  # type: ignore[return-value]


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean where `mask` holds, or zero if that is nowhere."""
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def as_targets(detections: list[Detections], min_score: float) -> Targets:
    """Each image's confident detections as its labels."""
    found, scores, labels = (
        # The extra, empty row keeps the shapes valid when nothing was detected.
        pad_sequence([*parts, parts[0].new_zeros((1, *parts[0].shape[1:]))], batch_first=True)[:-1]
        for parts in zip(*((d.boxes, d.scores, d.labels) for d in detections), strict=True)
    )
    kept = (scores >= min_score) & (found[..., 2:] - found[..., :2] >= MIN_BOX_SIDE).all(dim=-1)
    found[..., 2:] += ~kept[..., None]  # unused rows still need a width and a height
    return Targets(found, labels, kept, kept.new_zeros(kept.shape))
