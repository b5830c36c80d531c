"""Padded batches of images, each a pure function of the seed and its place in the run."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from shiftdet.data.crops import SampleReader
from shiftdet.data.dataset import Dataset
from shiftdet.data.transforms import InputSettings
from shiftdet.settings import require

PADDING_GREY = 116  # near ImageNet's mean, so near zero once normalised
MIN_SIDE = 32  # pixels; a thinner batch would vanish in a backbone's strides
MIN_BOX_SIDE = 0.5  # pixels; a thinner box has no stable regression target


@dataclass(frozen=True)
class Targets:
    """The labels of B images, padded to M >= 1 rows so that no shape depends on a device value."""

    boxes: Tensor  # [B, M, 4] x1, y1, x2, y2 in input pixels
    labels: Tensor  # [B, M] class indices from 0
    is_object: Tensor  # [B, M]
    is_ignored: Tensor  # [B, M] regions that are neither object nor background

    def to(self, device: torch.device) -> Targets:
        return Targets(*(_send(tensor, device) for tensor in vars(self).values()))


@dataclass(frozen=True)
class Batch:
    pixels: Tensor  # [B, 3, H, W] uint8 RGB, each image in the top left corner
    sizes: Tensor  # [B, 2] float width and height of each image without its padding
    targets: Targets | None = None

    def to(self, device: torch.device) -> Batch:
        targets = self.targets and self.targets.to(device)
        return Batch(_send(self.pixels, device), _send(self.sizes, device), targets)


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=True)


def stack_images(images: Sequence[Tensor], pad_to: int, *, pin: bool = False) -> Batch:
    height, width = (
        math.ceil(max(MIN_SIDE, *(image.shape[axis] for image in images)) / pad_to) * pad_to
        for axis in (1, 2)
    )
    shape = (len(images), height, width, 3)  # channels last
    pixels = torch.full(shape, PADDING_GREY, dtype=torch.uint8, pin_memory=pin).permute(0, 3, 1, 2)
    for slot, image in zip(pixels, images, strict=True):
        slot[:, : image.shape[1], : image.shape[2]] = image
    sizes = [[image.shape[2], image.shape[1]] for image in images]
    return Batch(pixels, torch.tensor(sizes, dtype=torch.float32))


def stack_targets(objects: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> Targets:
    """Pad each image's boxes, labels and crowd flags. A box too thin to learn is ignored."""
    shape = (len(objects), max(1, *(len(boxes) for boxes, _, _ in objects)))
    all_boxes = np.tile(np.array([0, 0, 1, 1], np.float32), (*shape, 1))
    all_labels = np.zeros(shape, np.int64)
    is_object, is_ignored = np.zeros(shape, bool), np.zeros(shape, bool)
    for image, (boxes, labels, crowd) in enumerate(objects):
        rows, is_thin = (image, slice(len(boxes))), boxes[:, 2:] - boxes[:, :2] < MIN_BOX_SIDE
        all_boxes[rows], all_labels[rows] = boxes, labels.clip(min=0)
        all_boxes[rows][:, 2:] += MIN_BOX_SIDE * is_thin
        is_ignored[rows] = crowd | is_thin.any(axis=1)
        is_object[rows] = ~is_ignored[rows]
    return Targets(*map(torch.from_numpy, (all_boxes, all_labels, is_object, is_ignored)))


def note_thin_boxes(dataset: Dataset, settings: InputSettings) -> tuple[str, ...]:
    """Count the objects that resizing makes too thin to learn. Refuse data that has no others."""
    sizes, of_image = np.unique(dataset.sizes, axis=0, return_inverse=True)
    factors = np.array([settings.resized_shape(*size) for size in sizes.tolist()]) / sizes
    objects = dataset.all_objects
    sides = (objects.boxes[:, 2:] - objects.boxes[:, :2]) * factors[of_image[dataset.owners], ::-1]
    is_thin = sides[~objects.crowd].min(axis=1) < MIN_BOX_SIDE
    remedy = "Raise 'input.size', or let `shiftdet adapt` plan the size."
    require(
        not (is_thin.any() and is_thin.all()),
        f"Resizing leaves every object of {dataset.location} thinner than half a pixel, so there "
        f"is nothing to learn. {remedy}",
    )
    note = (
        f"{dataset.location}: resizing leaves {is_thin.sum():,} of {len(is_thin):,} objects "
        f"thinner than half a pixel, so they are ignore regions. {remedy}"
    )
    return (note,) if is_thin.any() else ()


@dataclass(frozen=True)
class Sampler:
    """An endless series of augmented batches. Any of them can be made without the ones before."""

    dataset: Dataset
    settings: InputSettings
    images: int  # or crops, in a batch
    seed: tuple[int, ...]
    pin: bool = False

    @cached_property
    def reader(self) -> SampleReader:
        return SampleReader(self.dataset, self.settings)

    def indices(self, number: int) -> list[int]:
        """The images of batch `number`. Every image comes once an epoch."""
        count, each = len(self.dataset), self.settings.crops_per_image if self.settings.crop else 1
        slots = range(number * self.images, (number + 1) * self.images)
        places = (divmod(slot // each, count) for slot in slots)
        return [int(_shuffled(count, (*self.seed, 1, epoch))[place]) for epoch, place in places]

    def batch(self, number: int) -> Batch:
        rng, settings = np.random.default_rng((*self.seed, 2, number)), self.settings
        zoom, samples = settings.draw_zoom(rng), []
        for index in self.indices(number):
            sample = (
                self.reader.crop(index, rng, number)
                if settings.crop
                else self.reader.whole(index, zoom)
            )
            samples.append(sample.flipped() if settings.flip and rng.random() < 0.5 else sample)
        multiple = settings.crop or math.lcm(settings.pad_to, settings.bucket or 1)
        batch = stack_images([sample.image for sample in samples], multiple, pin=self.pin)
        if not self.dataset.labelled:
            return batch
        return replace(
            batch, targets=stack_targets([(s.boxes, s.labels, s.ignored) for s in samples])
        )


@lru_cache(maxsize=8)
def _shuffled(count: int, seed: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


def prefetch[T, U](load: Callable[[T], U], keys: Iterable[T], threads: int) -> Iterator[U]:
    """`map(load, keys)`, kept a little ahead on threads. Decoding and resizing release the GIL."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="shiftdet-loader")
    ahead: deque[Future[U]] = deque()
    try:
        for key in keys:
            ahead.append(pool.submit(load, key))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
