from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import smoke
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from shiftdet.data.reading import read_dataset
from shiftdet.evaluation.predictions import Prediction
from shiftdet.training import consensus
from shiftdet.training.predictor import Predictor


def view(*rows):
    """Each row is a box, a score and a label."""
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Prediction(table[:, :4], table[:, 4], table[:, 5].astype(np.int64))


def test_an_object_of_all_views_overtakes_a_surer_one_of_a_single_view():
    fused = consensus.fuse(
        [
            view([50, 50, 60, 60, 0.9, 0], [0, 0, 10, 10, 0.6, 0], [0, 0, 10, 10, 0.15, 1]),
            view([1, 0, 11, 10, 0.3, 0]),
            view([0, 0, 10, 10, 0.3, 0]),
        ]
    )
    assert fused.scores == pytest.approx([0.4, 0.3, 0.05])
    assert fused.labels.tolist() == [0, 0, 1]
    assert fused.boxes[0] == pytest.approx([1 / 6, 0, 10 + 1 / 6, 10])  # 0.09 of 0.54 moves it


def test_a_stray_box_beside_an_object_does_not_become_a_second_label():
    other = view([1, 0, 11, 10, 0.6, 0])  # which overlaps both boxes of the first view
    fused = consensus.fuse([view([0, 0, 10, 10, 0.9, 0], [4, 0, 14, 10, 0.06, 0]), other, other])
    assert fused.scores == pytest.approx([0.7])


def test_views_without_detections_count_as_misses():
    assert len(consensus.fuse([view(), view()]).scores) == 0
    assert consensus.fuse([view(), view([0, 0, 9, 9, 0.8, 0])]).scores == pytest.approx([0.4])


@given(st.integers(1, 2 * consensus.STRIP), st.integers(1, 3))
def test_views_that_agree_on_separate_objects_change_nothing(count, views):
    lefts, scores = 20 * np.arange(count), np.linspace(0.9, 0.1, count)
    one = view(*([x, 0, x + 10, 10, score, x % 3] for x, score in zip(lefts, scores, strict=True)))
    fused = consensus.fuse([one] * views)
    for name in ("boxes", "scores", "labels"):
        np.testing.assert_allclose(getattr(fused, name), getattr(one, name), rtol=1e-5)


class FindsWhite(Predictor):
    def detect(self, images):
        for image in images:
            rows, columns = torch.nonzero(image.pixels[0] > 127).T
            box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
            is_left = columns.min() < image.pixels.shape[2] / 2
            yield view([*box * image.original[0] / image.pixels.shape[1], 0.3 + 0.6 * is_left, 0])


@pytest.mark.parametrize(("flip", "score"), [(True, (0.9 + 0.3 + 0.3) / 3), (False, 0.9)])
def test_every_view_finds_the_object_in_the_images_own_pixels(tmp_path, flip, score):
    boxes = {"a.png": (20, 30, 60, 90), "b.png": (50, 10, 90, 50)}
    for (name, box), width in zip(boxes.items(), (200, 300), strict=True):
        picture = Image.new("RGB", (width, 100))
        picture.paste("white", box)
        picture.save(tmp_path / name)
    recipe, images = smoke("source_only_fcos"), read_dataset(tmp_path)
    recipe = replace(recipe, input=replace(recipe.input, flip=flip))
    predictor = FindsWhite(None, recipe, ("white",), torch.device("cpu"))
    for row, found in zip((1, 0), consensus.predict(predictor, images, (1, 0)), strict=True):
        assert found.scores == pytest.approx([score])
        assert found.boxes[0] == pytest.approx(boxes[images.file_name(row)], abs=2)


@pytest.mark.parametrize(("invert", "shown"), [(0, [10, 10, 10]), (0.3, [10, 245, 245])])
def test_a_model_that_learnt_from_negatives_also_looks_at_them(tmp_path, invert, shown):
    class Records(Predictor):
        def detect(self, images):
            for image in images:
                seen.append(image.pixels.unique().item())
                yield view()

    Image.new("RGB", (40, 40), (10, 10, 10)).save(tmp_path / "a.png")
    recipe, seen = smoke("source_only_dense", {"strong.invert": invert}), []
    predictor = Records(None, recipe, ("a",), torch.device("cpu"))
    list(consensus.predict(predictor, read_dataset(tmp_path), [0]))
    assert seen == shown
