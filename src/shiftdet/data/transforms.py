"""Resizing and flipping of an image together with its boxes."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from shiftdet.settings import require, require_positive


@dataclass(frozen=True, kw_only=True)
class InputSettings:
    size: int = 600  # the short side, in pixels
    max_aspect: float = 3.4  # the long side is at most this many times `size`
    jitter: tuple[float, float] = (1.0, 1.0)  # training multiplies `size` by a factor in this range
    flip: bool = True
    pad_to: int = 8  # a batch's height and width are multiples of this

    def __post_init__(self) -> None:
        require_positive(self, "input", "size", "max_aspect", "jitter", "pad_to")
        require(self.jitter[0] <= self.jitter[1], "Write 'input.jitter' as [lowest, highest].")
        require(32 <= self.size <= 8192, f"'input.size' must be 32 to 8192, not {self.size}.")

    def draw_short_side(self, rng: np.random.Generator) -> int:
        """Multiples of `pad_to` waste no padding, and few shapes keep kernel caches warm."""
        if self.jitter == (1.0, 1.0):
            return self.size
        return max(round(self.size * rng.uniform(*self.jitter) / self.pad_to), 1) * self.pad_to


def resize(image: Tensor, short_side: int, settings: InputSettings) -> Tensor:
    height, width = image.shape[-2:]
    longest = settings.size * settings.max_aspect
    scale = min(short_side / min(height, width), longest / max(height, width))
    size = [max(round(height * scale), 1), max(round(width * scale), 1)]
    return transforms.resize(image, size, antialias=True)


def rescale_boxes(boxes: np.ndarray, old: tuple[int, ...], new: tuple[int, ...]) -> np.ndarray:
    """Move x1, y1, x2, y2 boxes from an image of (height, width) `old` to one of `new`."""
    return boxes * np.array([new[1] / old[1], new[0] / old[0]] * 2, dtype=np.float32)


def flip(image: Tensor, boxes: np.ndarray) -> tuple[Tensor, np.ndarray]:
    mirrored = boxes.copy()
    mirrored[:, [0, 2]] = image.shape[-1] - boxes[:, [2, 0]]
    return transforms.horizontal_flip(image), mirrored
