"""Time scoring against pycocotools on the same generated detections, and compare the figures.

python benchmarks/evaluation.py [--images 5000] [--classes 8]
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

from shiftdet.data.dataset import Objects
from shiftdet.evaluation.metrics import score_objects
from shiftdet.evaluation.predictions import Prediction

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from coco_reference import load_into_pycocotools, run_pycocotools

DETECTIONS = 100


def random_boxes(rng: np.random.Generator, count: int) -> np.ndarray:
    corners = rng.uniform(0, 900, (count, 2))
    sides = rng.lognormal(4, 0.8, (count, 1)) * rng.uniform(0.7, 1.4, (count, 2))
    return np.hstack([corners, corners + sides]).astype(np.float32)


def random_image(rng: np.random.Generator, classes: int) -> tuple[Objects, Prediction]:
    """Up to 20 objects, three loose detections of each, and lower-scoring clutter."""
    count = int(rng.integers(1, 21))
    true, labels = random_boxes(rng, count), rng.integers(classes, size=count)
    sides = true[:, 2:] - true[:, :2]
    truth = Objects(boxes=true, labels=labels, crowd=rng.random(count) < 0.02, areas=sides.prod(1))
    loose = np.tile(true, (3, 1)) + rng.uniform(-0.2, 0.2, (3 * count, 4)) * np.tile(sides, (3, 2))
    clutter = DETECTIONS - len(loose)
    return truth, Prediction(
        np.vstack([loose, random_boxes(rng, clutter)], dtype=np.float32),
        np.sort(rng.random(DETECTIONS, np.float32) ** 3)[::-1],
        np.concatenate([np.tile(labels, 3), rng.integers(classes, size=clutter)]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--classes", type=int, default=8)
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    images = [random_image(rng, options.classes) for _ in range(options.images)]
    truths, predictions = zip(*images, strict=True)
    classes = [str(label) for label in range(options.classes)]

    start = time.process_time()
    scores = score_objects(truths, predictions, classes)
    ours = time.process_time() - start

    evaluation = load_into_pycocotools(truths, predictions, classes)  # not counted against it
    start = time.process_time()
    figures, per_class = run_pycocotools(evaluation, classes)
    theirs = time.process_time() - start

    mine = scores.summary() | scores.per_class
    difference = max(abs(mine[name] - value) for name, value in (figures | per_class).items())
    print(f"{options.images} images, {options.classes} classes, {DETECTIONS} detections an image")
    print(f"pycocotools  {theirs:6.2f} s of CPU  AP50 {figures['map50']:.4f}")
    print(f"shiftdet     {ours:6.2f} s of CPU  AP50 {scores.map50:.4f}, VOC figures included")
    print(f"{theirs / ours:.1f}x as fast; largest difference in any figure {difference:.1e}")
    if difference > 1e-9:
        sys.exit("The figures differ.")


if __name__ == "__main__":
    main()
