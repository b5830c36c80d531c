"""What the planner needs to know about the data. It reads no label of the target."""

from dataclasses import dataclass

import numpy as np

from shiftdet.data.dataset import Dataset, Domains, box_areas, evenly_spaced
from shiftdet.data.images import read_picture

LOOKED_AT = 8  # target images, for their colour
COLOURLESS = 3.0  # grey levels between a pixel's channels, on average; JPEG alone adds some
# With many classes, one with a few odd boxes must not decide for all.
CLASS_QUANTILE = 0.1


@dataclass(frozen=True)
class Measurements:
    """An object's side is the root of its area, in pixels of a source image of `short_side`."""

    short_side: float  # of the median source image
    aspect: float  # its long side over its short side
    small: float  # the median object of the class whose objects are smallest
    typical: float  # the median object
    large: float  # a tenth of the objects of the largest class are over this
    longest: float  # the median long side of the class whose objects are longest
    classes: int
    # Whether objects grow with their image, as in photos of one scene at several resolutions.
    grow_with_image: bool
    target_is_grey: bool


def measure(domains: Domains) -> Measurements:
    source, objects = domains.source, domains.source.all_objects
    short_sides, labels = source.sizes.min(axis=1), objects.labels[~objects.crowd]
    short_side = float(np.median(short_sides))
    pixels = np.sqrt(box_areas(objects.boxes))[~objects.crowd]
    relative = pixels * short_side / short_sides[source.owners[~objects.crowd]]
    grow_with_image = _spread(relative, labels) + 1e-6 < 0.98 * _spread(pixels, labels)
    sides = relative if grow_with_image else pixels
    by_class = np.array([np.quantile(part, [0.5, 0.9]) for part in _by_class(sides, labels)])
    lengths = (objects.boxes[:, 2:] - objects.boxes[:, :2]).max(axis=1)[~objects.crowd]
    assert domains.target is not None
    return Measurements(
        short_side=short_side,
        aspect=float(np.median(source.sizes.max(axis=1) / short_sides)),
        small=float(np.quantile(by_class[:, 0], CLASS_QUANTILE, method="lower")),
        typical=float(np.median(sides)),
        large=float(np.quantile(by_class[:, 1], 1 - CLASS_QUANTILE, method="higher")),
        longest=float(max(map(np.median, _by_class(lengths * sides / pixels, labels)))),
        classes=len(by_class),
        grow_with_image=grow_with_image,
        target_is_grey=_is_grey(domains.target),
    )


def _by_class(values: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    return [values[labels == label] for label in np.unique(labels)]


def _spread(sides: np.ndarray, labels: np.ndarray) -> float:
    """How much the objects of one class differ in size."""
    return float(sum(len(p) * np.log(p).var() for p in _by_class(sides, labels)) / len(sides))


def _is_grey(dataset: Dataset) -> bool:
    rows = evenly_spaced(len(dataset), LOOKED_AT)
    pictures = (read_picture(dataset.path(row), 64).resize((64, 64)) for row in rows)
    return all(np.ptp(np.asarray(picture), axis=2).mean() < COLOURLESS for picture in pictures)
