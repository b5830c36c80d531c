"""What VOC, YOLO and KITTI share: one label file for each image, matched by name."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import ClassVar

from shiftdet.data import files
from shiftdet.data.dataset import Dataset, fold
from shiftdet.data.findings import Finding
from shiftdet.data.formats.base import Box, Collector, Reader, is_split, split_name, unlabelled
from shiftdet.data.images import SUFFIXES
from shiftdet.errors import ShiftdetError

FILES_SNIFFED = 50
Size = tuple[int, int]


class Stems:
    """File names looked up without their suffix: as spelt first, then in any case."""

    def __init__(self, names: Iterable[str]) -> None:
        self.exact = {files.stem(name): name for name in names}
        self.folded = {fold(stem): name for stem, name in self.exact.items()}

    def get(self, stem: str) -> str | None:
        return self.exact.get(stem) or self.folded.get(fold(stem))


@dataclass(frozen=True)
class Sidecars(Reader):
    """Images under one folder, and their label files at the same places under another."""

    images: Path
    labels: Path

    suffix: ClassVar[str]
    signature: ClassVar[re.Pattern[bytes]]  # How a label file of this format starts.
    folder_names: ClassVar[Sequence[tuple[str, str]]]  # Usual names of the two folders.

    @abstractmethod
    def parse(self, file: Path) -> tuple[list[Box], Size]:
        """One image's boxes, and its height and width if the file states them."""

    def declared_classes(self) -> Sequence[str]:
        return ()

    def image_folders(self) -> list[Path]:
        return [self.images]

    def inputs(self) -> Iterable[Path]:
        yield from (self.images / name for name in files.walk(self.images))
        yield from (self.labels / name for name in files.walk(self.labels, [self.suffix]))

    def image_names(self) -> list[str]:
        return list(files.walk(self.images))

    def read_images(self) -> Dataset:
        return unlabelled(self.image_names())

    def read(self) -> Dataset:
        pairs, orphans = self.pairs()
        if not self.labels.exists():
            self._refuse_pooled_labels(pairs)
        if not orphans and not any(label for _, label in pairs):
            return self.read_images()
        collector = Collector(self.declared_classes())
        for name, label in pairs:
            if label:
                collector.add(name, *self.parse(label))
            else:
                collector.add(name, [])
                collector.findings.append(Finding("images with no label file, kept as empty", name))
        for label in filter(self.looks_like_labels, orphans):
            collector.findings.append(Finding("labels without their image", str(label), fatal=True))
        return collector.finish()

    def _refuse_pooled_labels(self, pairs: list[tuple[str, Path | None]]) -> None:
        pooled = Stems(file.name for file in files.files_in(self.labels.parent, [self.suffix]))
        if any(pooled.get(files.stem(name)) for name, _ in pairs):
            raise ShiftdetError(
                f"The images are in splits, and the labels in {self.labels.parent} are not. "
                f"Move those of {self.images} into {self.labels}."
            )

    def pairs(self) -> tuple[list[tuple[str, Path | None]], list[Path]]:
        """Each image with its label file, and the label files that no image claims."""
        label_names = list(files.walk(self.labels, [self.suffix]))
        stems = Stems(label_names)
        matches = {name: stems.get(files.stem(name)) for name in self.image_names()}
        claimed = set(matches.values())
        return (
            [(name, self.labels / label if label else None) for name, label in matches.items()],
            [self.labels / label for label in label_names if label not in claimed],
        )

    @classmethod
    def looks_like_labels(cls, file: Path) -> bool:
        return bool(cls.signature.match(files.head(file)))

    @classmethod
    def layouts(cls, path: Path) -> Iterator[tuple[str, Path, Path]]:
        """The name, image folder and label folder of each split of this format at `path`."""
        for images, labels in cls._folder_pairs(path):
            found = (labels / name for name in files.walk(labels, [cls.suffix]))
            not_empty = filter(files.head, found)
            if any(map(cls.looks_like_labels, islice(not_empty, FILES_SNIFFED))):
                yield from _splits(images, labels)
                return

    @classmethod
    def _folder_pairs(cls, path: Path) -> Iterator[tuple[Path, Path]]:
        for pair in cls.folder_names:
            # `path` holds the two folders, is one of them, or is a split inside one.
            for base, inner in ((path, ""), (path.parent, ""), (path.parent.parent, path.name)):
                images, labels = (files.child(base, name) for name in pair)
                if images and labels and path in (base, images / inner, labels / inner):
                    yield images / inner, labels / inner
        stems = Stems(file.name for file in files.files_in(path, [cls.suffix]))
        if stems.exact and any(stems.get(image.stem) for image in files.files_in(path, SUFFIXES)):
            yield path, path


def _splits(images: Path, labels: Path) -> Iterator[tuple[str, Path, Path]]:
    folders = files.subfolders(images)
    if any(is_split(folder.name) for folder in folders):
        for folder in folders:
            yield folder.name, folder, labels_of_split(images, labels, folder.name)
        if files.files_in(images, SUFFIXES):
            yield "all", images, labels
    else:
        yield "", images, labels


def labels_of_split(images: Path, labels: Path, split: str) -> Path:
    """`images/valid` goes with `labels/valid`, or with a `labels/val` that has no images."""
    spare = (f for f in files.subfolders(labels) if not files.child(images, f.name))
    respelt = (folder for folder in spare if split_name(folder.name) == split_name(split))
    return files.child(labels, split) or next(respelt, labels / split)


def numbers(words: Sequence[str], place: str) -> list[float]:
    try:
        return [float(word) for word in words]
    except ValueError:
        raise ShiftdetError(
            f"{place}: expected numbers with decimal points, found '{' '.join(words)[:80]}'. "
            "Correct it."
        ) from None
