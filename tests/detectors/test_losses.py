import math

import pytest
import torch
from builders import CLASSES, model_of, random_batch, targets_of
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.ops import box_iou

from shiftdet.detectors import boxes


def outputs_of(name, targets):
    detector = model_of(name).detector
    batch = random_batch(0, sizes=[(64, 64)] * len(targets.boxes))
    return detector, detector.heads(detector.features(batch), targets)


def test_fcos_assignment_and_losses_match_a_literal_loop():
    objects = [([2, 2, 62, 58], 0), ([10, 10, 30, 26], 1), ([14, 14, 26, 26], 2)]
    targets = targets_of(objects)
    detector, outputs = outputs_of("source_only_fcos", targets)
    limit = 256 * 64 / 800  # written at the published resolution
    focal = box = centre = weights = positives = 0
    for n, (x, y) in enumerate(outputs.points.tolist()):
        low, high = (0, limit) if n < 64 else (limit, math.inf)
        fitting = []
        for (x1, y1, x2, y2), label in objects:
            sides = (x - x1, y - y1, x2 - x, y2 - y)
            if min(sides) > 0 and low <= max(sides) <= high:
                fitting.append(((x2 - x1) * (y2 - y1), label, sides))
        _, label, sides = min(fitting, default=(0, CLASSES, None))
        assert outputs.labels[0, n] == label
        for k, p in enumerate(outputs.logits[0, n].sigmoid().tolist()):
            alpha, right = (0.25, p) if k == label else (0.75, 1 - p)
            focal -= alpha * (1 - right) ** 2 * math.log(right)
        if sides:
            left, top, right, bottom = sides
            weight = math.sqrt(
                min(left, right) / max(left, right) * min(top, bottom) / max(top, bottom)
            )
            guess = outputs.distances[0, n].tolist()
            true, predicted, shared = (
                (a + c) * (b + d)
                for a, b, c, d in (sides, guess, map(min, sides, guess, strict=True))
            )
            box -= weight * math.log((shared + 1) / (true + predicted - shared + 1))
            p = outputs.centerness[0, n].sigmoid().item()
            centre -= weight * math.log(p) + (1 - weight) * math.log(1 - p)
            weights, positives = weights + weight, positives + 1
    assert set(outputs.labels[0].tolist()) == {0, 1, 2, CLASSES}
    expected = {
        "class": focal / (positives + 1),
        "box": box / weights,
        "centerness": centre / positives,
    }
    found = {name: loss.item() for name, loss in detector.losses(outputs, targets).items()}
    assert found == pytest.approx(expected, rel=1e-4)


def test_roi_labels_and_class_loss_match_torchvisions():
    targets = targets_of([([5, 5, 30, 30], 2), ([30, 20, 60, 60], 0)])
    detector, outputs = outputs_of("source_only_rcnn", targets)
    regions, scores = outputs.regions, outputs.scores
    iou, match = box_iou(regions.boxes[0], targets.boxes[0]).max(dim=1)
    labels = torch.where(iou >= 0.5, targets.labels[0, match], CLASSES)
    assert regions.valid.all() and torch.equal(regions.labels[0], labels)

    # torchvision puts the background first and uses a smooth L1 with beta 1/9.
    wanted = boxes.encode(targets.boxes[0, match], regions.boxes[0]) * torch.tensor([10, 10, 5, 5])
    deltas = torch.nn.functional.pad(scores.deltas[0].flatten(1), (4, 0))
    shifted = (labels + 1) % (CLASSES + 1)
    class_loss, _ = fastrcnn_loss(scores.logits[0].roll(1, 1), deltas, [shifted], [wanted])
    errors = [
        (scores.deltas[0, row, label] - wanted[row]).abs()
        for row, label in enumerate(labels)
        if label < CLASSES
    ]
    box_loss = sum(torch.where(e < 1, e * e / 2, e - 0.5).sum() for e in errors) / len(labels)
    losses = detector.losses(outputs, targets)
    torch.testing.assert_close((losses["roi_class"], losses["roi_box"]), (class_loss, box_loss))


@pytest.mark.parametrize("name", ["source_only_rcnn", "source_only_fcos"])
def test_an_image_without_objects_has_only_class_losses(name):
    detector, outputs = outputs_of(name, targets_of([]))
    for loss_name, loss in detector.losses(outputs, targets_of([])).items():
        assert (loss > 0) if loss_name.endswith("class") else (loss == 0)


@pytest.mark.parametrize("name", ["source_only_rcnn", "source_only_fcos"])
def test_an_ignore_region_is_neither_object_nor_background(name):
    targets = targets_of([([-200, -200, 300, 300], -1, True)])
    detector, outputs = outputs_of(name, targets)
    assert all(loss == 0 for loss in detector.losses(outputs, targets).values())


@pytest.mark.parametrize("name", ["source_only_rcnn", "source_only_fcos"])
def test_an_object_inside_an_ignore_region_still_counts(name):
    targets = targets_of([([0, 0, 64, 64], -1, True), ([10, 10, 40, 40], 1)])
    detector, outputs = outputs_of(name, targets)
    instances = detector.instances(outputs)
    assert set(instances.labels[instances.valid].tolist()) == {1}
