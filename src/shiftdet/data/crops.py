"""Training samples from a data set: whole images, or crops with more objects pasted in."""

from functools import cached_property, lru_cache

import numpy as np
import torch

from shiftdet.data import transforms
from shiftdet.data.dataset import Dataset
from shiftdet.data.images import read_image
from shiftdet.data.transforms import InputSettings, Sample

PASTE_MARGIN = 6  # pixels of its own ground, over which a pasted object fades into the crop
OVERVIEW_SIDE = 640
DONOR_BATCHES = 50  # after which each class swaps one of its images for another
DONOR_STRIDE = 1_000_003  # a prime, so that the next object is in another image, and all get a turn
LARGEST_PASTED = 0.6  # of the crop's side


class SampleReader:
    def __init__(self, dataset: Dataset, settings: InputSettings) -> None:
        self.dataset, self.settings = dataset, settings
        self._capacity = 0  # images
        if settings.cache:
            largest = self._kept_shape(int(dataset.sizes.prod(axis=1).argmax()))
            self._capacity = settings.cache * 2**20 // (3 * largest[0] * largest[1])
        self._kept = lru_cache(max(self._capacity, 1))(self._read_to_keep)

    def whole(self, index: int, zoom: float = 1.0) -> Sample:
        shape = self.settings.resized_shape(*self.dataset.size(index), zoom)
        return self._kept(index).resized(shape) if self.settings.cache else self._read(index, shape)

    def crop(self, index: int, rng: np.random.Generator, batch: int = 0) -> Sample:
        """A square at a zoom of its own. It is cut first, so that only its pixels are resized."""
        on_object, box = rng.random() < self.settings.object_crops, None
        if on_object and rng.random() < self.settings.balance and self._holders:
            index, box = self._draw_donor(rng, batch)
        sample, side = self._kept(index), self.settings.crop
        if on_object and box is None:
            box = _draw_box(sample, rng)
        factor, extent = self._draw_factor(index, sample, rng), np.array(sample.shape[::-1])
        window = np.minimum(max(round(side / factor), 1), extent)
        corner = _draw_corner(extent, window, box, rng)
        width, height = np.where(window < extent, side, (extent * factor).round().clip(1, side))
        crop = sample.cropped(*corner, *(corner + window)).resized((int(height), int(width)))
        for _ in range(rng.integers(self.settings.paste + 1) if self._holders else 0):
            crop = _paste(self._draw_object(rng, batch), crop, rng)
        return crop

    def overview(self, index: int, zoom: float = 1.0) -> Sample:
        """A view to measure a model on: the whole image, or a large part of a cropped one."""
        sample = self.whole(index, zoom)
        if not self.settings.crop:
            return sample
        extent, rng = np.array(sample.shape[::-1]), np.random.default_rng(index)
        window = np.minimum(OVERVIEW_SIDE, extent)
        corner = _draw_corner(extent, window, _draw_box(sample, rng), rng)
        return sample.cropped(*corner, *(corner + window))

    def forget(self) -> None:
        """Free the decoded images now. They are in a reference cycle."""
        self._kept.cache_clear()

    def _read(self, index: int, shape: tuple[int, int]) -> Sample:
        image = transforms.resize(read_image(self.dataset.path(index), min(shape)), shape)
        found = self.dataset.objects(index)
        boxes = transforms.rescale_boxes(found.boxes, self.dataset.size(index), shape)
        return Sample(image, boxes, found.labels, found.crowd)

    def _kept_shape(self, index: int) -> tuple[int, int]:
        """As large as any zoom needs, and never larger than the file."""
        size = self.dataset.size(index)
        return min(self.settings.resized_shape(*size, self.settings.jitter[1]), size)

    def _read_to_keep(self, index: int) -> Sample:
        return self._read(index, self._kept_shape(index))

    def _draw_factor(self, index: int, kept: Sample, rng: np.random.Generator) -> float:
        shape = self.settings.resized_shape(*self.dataset.size(index))
        return self.settings.draw_zoom(rng) * max(shape) / max(kept.shape)

    @property
    def fits_in_cache(self) -> bool:
        return self._capacity >= len(self.dataset)

    @cached_property
    def _holders(self) -> list[tuple[int, np.ndarray]]:
        """Each class that has objects, with the image of each."""
        objects, owners = self.dataset.all_objects, self.dataset.owners
        labels = np.unique(objects.labels[~objects.crowd]).tolist()
        return [(label, owners[(objects.labels == label) & ~objects.crowd]) for label in labels]

    def _draw_donor(self, rng: np.random.Generator, batch: int) -> tuple[int, np.ndarray]:
        """An image and a box in it, of any class with the same chance."""
        label, images = self._holders[rng.integers(len(self._holders))]
        # Only as many at a time as stay in the cache. They move on as the run does.
        at_a_time = max(self._capacity // (2 * len(self._holders)), 1)
        place = rng.integers(len(images) if self.fits_in_cache else at_a_time)
        index = int(images[(place + batch // DONOR_BATCHES) * DONOR_STRIDE % len(images)])
        sample = self._kept(index)
        return index, rng.choice(sample.boxes[(sample.labels == label) & ~sample.ignored])

    def _draw_object(self, rng: np.random.Generator, batch: int) -> Sample:
        index, box = self._draw_donor(rng, batch)
        sample = self._kept(index)
        factor = self._draw_factor(index, sample, rng)
        grown = box + np.array([-1, -1, 1, 1]) * (PASTE_MARGIN / factor + 1)
        patch = sample.cropped(*grown.clip(0, sample.shape[::-1] * 2).astype(int))
        height, width = (max(round(side * factor), 1) for side in patch.shape)
        return patch.resized((height, width))


def _draw_box(sample: Sample, rng: np.random.Generator) -> np.ndarray | None:
    """Of any of the image's classes with the same chance."""
    if sample.ignored.all():
        return None
    label = rng.choice(np.unique(sample.labels[~sample.ignored]))
    return rng.choice(sample.boxes[(sample.labels == label) & ~sample.ignored])


def _draw_corner(
    extent: np.ndarray, window: np.ndarray, box: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """The left and top of a window that holds `box`. Both sizes are a width and a height."""
    # Without a box it may start outside, or the edges would be seen less often than the middle.
    ends = (-window / 4, extent - window * 3 / 4) if box is None else (box[2:] - window, box[:2])
    return rng.uniform(*np.sort(ends, axis=0)).clip(0, extent - window).astype(int)


def _paste(patch: Sample, crop: Sample, rng: np.random.Generator) -> Sample:
    """The crop with the patch in its brightness, if the place drawn for it is free."""
    size, room = np.array(patch.shape[::-1]), np.array(crop.shape[::-1])
    if (size > LARGEST_PASTED * room).any():
        return crop
    near = rng.integers(room - size)
    far = near + size
    if ((crop.boxes[:, :2] < far) & (crop.boxes[:, 2:] > near)).all(axis=1).any():
        return crop
    image = crop.image.clone()
    ground = image[:, near[1] : far[1], near[0] : far[0]]
    rows, columns = (torch.arange(side) for side in patch.shape)
    rows, columns = ((x.minimum(x.flip(0)) / PASTE_MARGIN).clamp(max=1) for x in (rows, columns))
    rim = 1 - rows[:, None] * columns
    difference = ground.float() - patch.image
    offset = (difference * rim).sum(dim=(1, 2), keepdim=True) / rim.sum()
    ground.copy_((patch.image + offset + rim * (difference - offset)).round().clamp(0, 255))
    boxes = patch.boxes + np.tile(near, 2).astype(np.float32)
    parts = zip(
        (crop.boxes, crop.labels, crop.ignored), (boxes, patch.labels, patch.ignored), strict=True
    )
    return Sample(image, *map(np.concatenate, parts))
