"""Resizing, cropping and flipping of an image together with its boxes."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from shiftdet.data.dataset import box_areas
from shiftdet.settings import require, require_fractions, require_positive

MIN_VISIBLE = 0.5  # of an object that a crop cuts; less of it is an ignore region


@dataclass(frozen=True, kw_only=True)
class InputSettings:
    size: int = 600  # the short side, in pixels
    max_aspect: float = 3.4  # the long side is at most this many times `size`
    scale: float = 0.0  # above 0, images are resized by this factor, and not to `size`
    tile: int = 0  # above 0, a resized image with a longer side is predicted in tiles of this side
    jitter: tuple[float, float] = (1.0, 1.0)  # training zooms by a factor in this range
    flip: bool = True  # training mirrors half of the images; turn it off if left and right matter
    pad_to: int = 8  # a batch's height and width are multiples of this
    bucket: int = 0  # above 0, training pads to multiples of this, so that batches have few shapes
    crop: int = 0  # above 0, training sees squares of this side from the resized images
    object_crops: float = 0.7  # the fraction of crops that hold an object; the rest lie anywhere
    balance: float = 0.0  # the fraction of those that are drawn evenly from all the classes
    crops_per_image: int = 1  # more saves decoding where the images do not fit in the cache
    paste: int = 0  # a labelled crop gets up to this many objects from other images
    cache: int = 0  # megabytes of decoded images that each stream keeps in memory

    def __post_init__(self) -> None:
        require_positive(self, "input", "size", "max_aspect", "jitter", "pad_to", "crops_per_image")
        require_fractions(self, "input", "object_crops", "balance")
        require(self.jitter[0] <= self.jitter[1], "Write 'input.jitter' as [lowest, highest].")
        require(32 <= self.size <= 8192, f"'input.size' must be 32 to 8192, not {self.size}.")
        require(self.scale <= 16, f"'input.scale' must be 16 or less, not {self.scale}.")
        require(self.crop or not self.paste, "'input.paste' needs 'input.crop'.")

    def draw_zoom(self, rng: np.random.Generator) -> float:
        if self.jitter == (1.0, 1.0):
            return 1.0
        if self.crop:
            return math.exp(rng.uniform(*np.log(self.jitter)))
        # Multiples of `pad_to` waste no padding, and few shapes keep kernel caches warm.
        multiples = round(self.size * rng.uniform(*self.jitter) / self.pad_to)
        return max(multiples, 1) * self.pad_to / self.size

    def training_pixels(self, height: int, width: int) -> int:
        """About how many a training batch holds for one image of this size."""
        return self.crop**2 or math.prod(self.resized_shape(height, width))

    def resized_shape(self, height: int, width: int, zoom: float = 1.0) -> tuple[int, int]:
        """The height and width at which the detector sees an image."""
        longest = self.size * self.max_aspect
        fitted = min(zoom * self.size / min(height, width), longest / max(height, width))
        factor = zoom * self.scale or fitted
        return max(round(height * factor), 1), max(round(width * factor), 1)


@dataclass(frozen=True)
class Sample:
    """An image, uint8 [3, H, W], and its boxes as x1, y1, x2, y2 in its pixels."""

    image: Tensor
    boxes: np.ndarray
    labels: np.ndarray
    ignored: np.ndarray  # which boxes are ignore regions

    @property
    def shape(self) -> tuple[int, int]:
        return self.image.shape[1], self.image.shape[2]

    def resized(self, shape: tuple[int, int]) -> Self:
        boxes = rescale_boxes(self.boxes, self.shape, shape)
        return replace(self, image=resize(self.image, shape), boxes=boxes)

    def flipped(self) -> Self:
        boxes = flip_boxes(self.boxes, self.shape[1])
        return replace(self, image=transforms.horizontal_flip(self.image), boxes=boxes)

    def cropped(self, left: int, top: int, right: int, bottom: int) -> Sample:
        moved = self.boxes - np.array([left, top] * 2, np.float32)
        inside = moved.clip(0, np.array([right - left, bottom - top] * 2, np.float32))
        visible = box_areas(inside) / box_areas(moved)
        kept, ignored = visible > 0, self.ignored | (visible < MIN_VISIBLE)
        image = self.image[:, top:bottom, left:right]
        return Sample(image, inside[kept], self.labels[kept], ignored[kept])


def resize(image: Tensor, shape: tuple[int, int]) -> Tensor:
    return transforms.resize(image, list(shape), antialias=True)


def rescale_boxes(boxes: np.ndarray, old: tuple[int, ...], new: tuple[int, ...]) -> np.ndarray:
    """Move x1, y1, x2, y2 boxes from an image of (height, width) `old` to one of `new`."""
    return boxes * np.array([new[1] / old[1], new[0] / old[0]] * 2, dtype=np.float32)


def flip_boxes(boxes: np.ndarray, width: int) -> np.ndarray:
    mirrored = boxes.copy()
    mirrored[:, [0, 2]] = width - boxes[:, [2, 0]]
    return mirrored
