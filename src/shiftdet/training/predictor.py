"""Running a detector on images: resized, tiled if they are large, and in batches."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from shiftdet.data import transforms
from shiftdet.data.batches import prefetch, stack_images
from shiftdet.data.dataset import Dataset
from shiftdet.data.images import image_size, open_image, read_image
from shiftdet.detectors import tiling
from shiftdet.detectors.detector import Detector
from shiftdet.detectors.structures import Detections
from shiftdet.evaluation.matching import MAX_DETECTIONS
from shiftdet.evaluation.predictions import CONFIDENT, Prediction
from shiftdet.training.model import uses_bf16
from shiftdet.training.recipe import Recipe
from shiftdet.training.workers import Workers

CPU_BATCH_PIXELS, GPU_BATCH_PIXELS = 500_000, 4_000_000
MAX_BATCH_IMAGES = 64
BATCHES_GATHERED = 4  # among which images of one shape are brought together
PLAUSIBLE = 0.75  # of its class's threshold: the score from which a detection counts in a crowd
MOST_ROOM = 3200  # detections in one image or tile, as far as a crowd raises the cap


@dataclass(frozen=True)
class Resized:
    pixels: Tensor  # uint8 [3, H, W], as the detector sees them
    original: tuple[int, int]  # height and width


@dataclass(frozen=True)
class Predictor:
    """Only images of one shape share a batch, so no result depends on the others in it."""

    detector: Detector
    recipe: Recipe
    classes: tuple[str, ...]
    device: torch.device
    origin: str = "the detector"  # which of its run's weights these are
    thresholds: tuple[float, ...] = ()  # each class's score from which a detection is trusted
    firm_cap: bool = False  # whether `max_detections` holds in a crowded image too

    @property
    def class_thresholds(self) -> tuple[float, ...]:
        return self.thresholds or (CONFIDENT,) * len(self.classes)

    @property
    def bf16(self) -> bool:
        return uses_bf16(self.recipe.precision, self.device, predicting=True)

    @property
    def makes_room(self) -> bool:
        """A cap below the usual one was chosen on purpose."""
        return not self.firm_cap and self.detector.settings.max_detections >= MAX_DETECTIONS

    @property
    def loader_threads(self) -> int:
        """Decoding a large photo takes longer than detecting in it, so it may use every core."""
        return max(Workers(self.device).loader_threads, min(torch.get_num_threads(), 8))

    def predict(
        self, dataset: Dataset, indices: Iterable[int] | None = None
    ) -> Iterator[Prediction]:
        return self._fitted_to(dataset).detect(self.read_all(dataset, indices))

    def predict_images(self, images: Iterable[Tensor]) -> list[Prediction]:
        """The detections in uint8 RGB images [3, H, W], each in its own pixels."""
        return list(self.detect(map(self.resize, images)))

    def predict_image(self, image: Tensor) -> Prediction:
        return self.predict_images([image])[0]

    def read_all(self, dataset: Dataset, indices: Iterable[int] | None = None) -> Iterator[Resized]:
        chosen = range(len(dataset)) if indices is None else indices
        return prefetch(
            lambda i: self.read(dataset.path(i), dataset.size(i)), chosen, self.loader_threads
        )

    def read(self, file: Path | BinaryIO, size: tuple[int, int] | None = None) -> Resized:
        """Decode an image of this height and width as training does: no larger than need be."""
        if size is None:
            with open_image(file) as image:
                can_shrink = image.format in ("JPEG", "MPO")
            if not can_shrink:
                return self.resize(read_image(file))
            size = image_size(file)
        shape = self.recipe.input.resized_shape(*size)
        return Resized(transforms.resize(read_image(file, min(shape)), shape), size)

    def resize(self, image: Tensor) -> Resized:
        _, height, width = image.shape
        shape = self.recipe.input.resized_shape(height, width)
        return Resized(transforms.resize(image, shape), (height, width))

    def detect(self, images: Iterable[Resized]) -> Iterator[Prediction]:
        """One prediction for each image, in order. Only a few batches are held at a time."""
        gathered: list[Resized] = []
        batches = 0.0
        for image in images:
            gathered.append(image)
            batches += 1 / self._batch_size(image.pixels.shape)
            if batches > BATCHES_GATHERED - 1e-6:
                yield from self._detect_together(gathered)
                gathered, batches = [], 0
        yield from self._detect_together(gathered)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def with_room_for(self, detections: int) -> Predictor:
        """The same weights with a higher cap on the detections in an image or a tile."""
        detector = copy.copy(self.detector)
        detector.settings = detector.settings.with_room_for(detections)
        return replace(self, detector=detector)

    def _fitted_to(self, dataset: Dataset) -> Predictor:
        """Labels tell whether the data is crowded. If not, a benchmark's cap must hold."""
        if not dataset.labelled or not self.makes_room:
            return self
        counts = np.bincount(dataset.owners[~dataset.all_objects.crowd], minlength=1)
        if counts.max() <= self.detector.settings.max_detections:
            return replace(self, firm_cap=True)
        shape = self.recipe.input.resized_shape(*dataset.size(int(counts.argmax())))
        tiles = len(tiling.windows(*shape, self.recipe.input.tile))
        return self.with_room_for(2 * int(counts.max()) // tiles)

    def _batch_size(self, shape: Sequence[int]) -> int:
        pixels = CPU_BATCH_PIXELS if self.device.type == "cpu" else GPU_BATCH_PIXELS
        return min(max(pixels // (shape[-2] * shape[-1]), 1), MAX_BATCH_IMAGES)

    def _detect_together(self, images: list[Resized]) -> Iterator[Prediction]:
        tile = self.recipe.input.tile
        grids = [tiling.windows(i.pixels.shape[1], i.pixels.shape[2], tile) for i in images]
        views = [
            image.pixels[:, top:bottom, left:right]
            for image, grid in zip(images, grids, strict=True)
            for left, top, right, bottom in grid
        ]
        in_views = iter(self._detect_views(views))
        for image, grid in zip(images, grids, strict=True):
            found, *others = parts = [next(in_views) for _ in grid]
            if others:
                counts = torch.tensor([len(part.scores) for part in parts])
                seen_in = torch.tensor(grid).float().repeat_interleave(counts, dim=0)
                size = torch.tensor(grid[-1][2:]).float()
                found = tiling.merge(tiling.concatenate(parts), seen_in, size, tile)
            resized = image.pixels.shape[1:]
            boxes = transforms.rescale_boxes(found.boxes.numpy(), resized, image.original)
            yield Prediction(boxes, found.scores.numpy(), found.labels.numpy())

    def _detect_views(self, views: list[Tensor]) -> list[Detections]:
        """The detections in whole images or tiles, on the CPU."""
        if any(module.training for module in (self.detector, *self.detector.children())):
            self.detector.eval()
        pad_to, by_shape = self.recipe.input.pad_to, defaultdict(list)
        for place, view in enumerate(views):
            by_shape[tuple(-(-side // pad_to) * pad_to for side in view.shape[1:])].append(place)
        results: dict[int, Detections] = {}
        for shape, places in by_shape.items():
            for start in range(0, len(places), size := self._batch_size(shape)):
                chosen = places[start : start + size]
                batch = stack_images([views[place] for place in chosen], pad_to).to(self.device)
                with self.autocast():
                    detected = self.detector.predict(batch)
                for place, found in zip(chosen, detected, strict=True):
                    found = Detections(found.boxes.cpu(), found.scores.cpu(), found.labels.cpu())
                    results[place] = self._uncrowded(views[place], found)
        return [results[place] for place in range(len(views))]

    def _uncrowded(self, view: Tensor, found: Detections) -> Detections:
        """Look again with more room where the cap may have cut off real objects."""
        cap, count = self.detector.settings.max_detections, len(found.scores)
        # A list that ends in unsure detections was not cut short. One that does not may have been,
        # even below the cap, by a detector's inner limits.
        is_cut_short = count > cap / 4 and self._plausible(found) > 0.9 * count
        if not (self.makes_room and is_cut_short and cap < MOST_ROOM):
            return found
        (more,) = self.with_room_for(min(4 * cap, MOST_ROOM))._detect_views([view])
        crowd = self._plausible(more)
        return more[: 2 * crowd] if crowd > cap else found

    def _plausible(self, found: Detections) -> int:
        least = PLAUSIBLE * np.array(self.class_thresholds)
        return int((found.scores.numpy() >= least[found.labels.numpy()]).sum())
