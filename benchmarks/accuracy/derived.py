"""Make a domain pair that is unlike a given one, to check `adapt`'s plan on.

python benchmarks/accuracy/derived.py KIND SOURCE TARGET VAL OUT

All three data sets need labels. OUT gets `source`, `target` and `val`. The kinds are:

    close-ups   a window around one object, which fills a third of its side
    portraits   the same, and the object fills two thirds
    huge        up to 81 images joined into one
    thirty      30 images of each domain to train on
    numbered    100 classes: a two-digit number is written on each object
"""

import argparse
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from shiftdet.atomic import write_json
from shiftdet.data.dataset import Dataset, box_areas, evenly_spaced
from shiftdet.data.images import read_picture
from shiftdet.data.reading import read_dataset
from shiftdet.inference.detections import as_xywh

Example = tuple[Image.Image, np.ndarray, list[str]]  # a picture, its boxes and their classes
WINDOW, WINDOWS, LEAST_SIDE = 320, 300, 24
GRID = 9


def examples(dataset: Dataset, count: int | None = None) -> Iterator[Example]:
    for row in evenly_spaced(len(dataset), count or len(dataset)):
        objects = dataset.objects(row)
        objects = objects.take(~objects.crowd)
        names = [dataset.classes[label] for label in objects.labels]
        yield read_picture(dataset.path(row)), objects.boxes, names


def windows(dataset: Dataset, fills: float) -> Iterator[Example]:
    rng, found = np.random.default_rng(0), []
    for picture, boxes, names in examples(dataset):
        for box in boxes[box_areas(boxes) >= LEAST_SIDE**2]:
            side = min(max(box[2:] - box[:2]) / fills * rng.uniform(0.8, 1.25), *picture.size)
            corner = rng.uniform(*np.sort([box[2:] - side, box[:2]], axis=0))
            found.append(
                (picture, boxes, names, corner.clip(0, np.array(picture.size) - side), side)
            )
    for place in evenly_spaced(len(found), WINDOWS):
        picture, boxes, names, corner, side = found[place]
        moved = (boxes - np.tile(corner, 2)) * WINDOW / side
        inside = moved.clip(0, WINDOW)
        is_kept = box_areas(inside) >= 0.4 * box_areas(moved)
        window = picture.resize((WINDOW, WINDOW), box=(*corner, *(corner + side)))
        yield window, inside[is_kept], np.array(names)[is_kept].tolist()


def huge(dataset: Dataset) -> Iterator[Example]:
    parts, (height, width) = list(examples(dataset)), dataset.sizes.max(axis=0).tolist()
    for start in range(0, len(parts), GRID**2):
        group, boxes, names = parts[start : start + GRID**2], [], []
        whole = Image.new("RGB", (GRID * width, math.ceil(len(group) / GRID) * height))
        for place, (picture, its_boxes, its_names) in enumerate(group):
            whole.paste(picture, corner := (place % GRID * width, place // GRID * height))
            boxes.append(its_boxes + np.tile(corner, 2))
            names += its_names
        yield whole, np.concatenate(boxes), names


def numbered(dataset: Dataset) -> Iterator[Example]:
    rng = np.random.default_rng(len(dataset))
    for picture, boxes, _ in examples(dataset):
        names = [f"{number:02}" for number in rng.integers(100, size=len(boxes))]
        for box, name in zip(boxes, names, strict=True):
            size, centre = max(min(box[2:] - box[:2]) / 2, 1), (box[:2] + box[2:]) / 2
            ImageDraw.Draw(picture).text(
                centre.tolist(), name, "black", anchor="mm", font_size=size
            )
        yield picture, boxes, names


KINDS = {
    "close-ups": partial(windows, fills=1 / 3),
    "portraits": partial(windows, fills=2 / 3),
    "huge": huge,
    "thirty": partial(examples, count=30),
    "numbered": numbered,
}


def write(folder: Path, made: Iterator[Example]) -> None:
    (folder / "images").mkdir(parents=True)
    images, annotations, ids = [], [], {}
    for number, (picture, boxes, names) in enumerate(made):
        picture.save(folder / "images" / f"{number}.jpg", quality=95)
        images.append({"id": number, "file_name": f"{number}.jpg"})
        annotations += [
            {"image_id": number, "category_id": ids.setdefault(name, len(ids)), "bbox": box}
            for box, name in zip(as_xywh(boxes).tolist(), names, strict=True)
        ]
    categories = [{"id": number, "name": name} for name, number in sorted(ids.items())]
    document = {"images": images, "categories": categories, "annotations": annotations}
    write_json(folder / "annotations.json", document)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("kind", choices=KINDS)
    for name in ("source", "target", "val", "out"):
        parser.add_argument(name)
    options = vars(parser.parse_args())
    for role in ("source", "target", "val"):
        is_whole = (options["kind"], role) == ("thirty", "val")
        make = examples if is_whole else KINDS[options["kind"]]
        write(Path(options["out"], role), make(read_dataset(options[role])))


if __name__ == "__main__":
    main()
