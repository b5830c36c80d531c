"""The moving average, the teacher, DINO alignment and the augmentations."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from builders import losses_of, micro_batch, model_of, random_batch, seen_by, smoke, targets_of
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms import v2

from shiftdet.adaptation.augmentation.rescale import RescaleSettings, cropped, resized
from shiftdet.adaptation.augmentation.restyle import RestyleSettings, match_colours
from shiftdet.adaptation.self_training.ema import EmaSettings
from shiftdet.adaptation.self_training.teacher import mask_blocks
from shiftdet.data.batches import PADDING_GREY, Batch, stack_images
from shiftdet.detectors.structures import Detections
from shiftdet.errors import ShiftdetError
from shiftdet.training.step import Step
from shiftdet.training.workers import Workers

NO_VIEW = {"strong.jitter": 0, "strong.greyscale": 0, "strong.blur": 0, "teacher.mask_share": 0}


def test_the_average_blends_weights_and_float_buffers_and_copies_counters():
    student = torch.nn.BatchNorm1d(1)
    average = EmaSettings(horizon=0.1).build(student)
    with torch.no_grad():
        average.after_step(student, 0.90)
        (
            student.weight.fill_(11),
            student.running_mean.fill_(20),
            student.num_batches_tracked.fill_(7),
        )
        average.after_step(student, 0.91)  # a tenth of the horizon
    mean = average.train().detector
    assert (mean.weight.item(), mean.running_mean.item()) == pytest.approx((2, 2))
    assert mean.num_batches_tracked == 7 and not mean.training


def test_the_average_is_the_result_and_trails_the_student():
    model = model_of("source_only_strong", {"steps": 100})
    step = Step(model, Workers.current("cpu"))
    step(80, [micro_batch()])
    before = model.result.classifier.weight.clone()
    step(81, [micro_batch(1)])
    expected = before.lerp(model.detector.classifier.weight, 0.1)
    torch.testing.assert_close(model.result.classifier.weight, expected)
    assert not torch.equal(expected, before)


@pytest.mark.parametrize("name", ["teacher_fcos", "teacher_rcnn"])
def test_a_student_has_nothing_to_learn_from_its_equal_until_the_views_differ(name):
    def pull(overrides):
        model = model_of(name, overrides | ({"teacher.min_score": 0} if "rcnn" in name else {}))
        for detector in (model.detector, model.result):
            detector.classifier.bias.data.zero_()
        losses = losses_of(model)
        # An exact tie is the kink of the box losses, where they have no one gradient.
        loss = sum(v for k, v in losses.items() if k.startswith("teacher_") and "box" not in k)
        boxes = sum(v for k, v in losses.items() if k.startswith("teacher_") and "box" in k)
        loss.backward()
        assert all(p.grad is None for p in model.result.parameters())
        return max(
            p.grad.abs().max() for p in model.detector.parameters() if p.grad is not None
        ), boxes

    assert max(pull(NO_VIEW)) < 1e-5 < min(pull({}))


def test_the_teacher_waits_for_its_burn_in_and_needs_an_alignment_loss_for_cagrad():
    assert not any("teacher" in name for name in losses_of(model_of("teacher_fcos"), progress=0.4))
    with pytest.raises(ShiftdetError, match="alignment loss"):
        smoke("teacher_fcos", {"cagrad.enabled": True})


def test_every_stronger_term_combines_with_csda_and_cagrad():
    terms = [
        "rescale",
        "restyle",
        "strong",
        "average",
        "teacher",
        "dino",
        "pixel",
        "nodes",
        "sgff",
        "safe",
    ]
    model = model_of("csda_fcos", {"terms": terms, "cagrad.enabled": True})
    figures = Step(model, Workers.current("cpu"))(8, [micro_batch()])
    assert {"loss/teacher_class", "loss/dino_target", "loss/safe", "cagrad/tau1"} <= figures.keys()
    assert all(value.isfinite() for value in figures.values())


def test_masking_hides_whole_blocks():
    batch = Batch(torch.zeros(2, 3, 70, 90, dtype=torch.uint8), torch.tensor([[90.0, 70]] * 2))
    torch.manual_seed(0)
    hidden = mask_blocks(batch, 5, 0.25).pixels == PADDING_GREY
    blocks = torch.nn.functional.avg_pool2d(hidden.float(), 5)
    assert blocks.unique().tolist() == [0, 1] and blocks.mean() == pytest.approx(0.25, abs=0.06)


def test_dino_pulls_the_backbone_and_stays_out_of_checkpoints():
    model = model_of("dino_fcos")
    term, seen = model.terms["dino"], seen_by(model)
    assert set(term(replace(seen, progress=0)).alignment) == {"dino_source"}
    term(seen).alignment["dino_target"].backward()
    assert all(p.grad is not None for p in model.detector.backbone.parameters())
    assert all(key.startswith("projection.") for key in term.state_dict())

    wanted = term.patches(
        seen.plain_source.pixels, seen.source.features.stages[-1].values.shape[2:]
    )
    for sign, distance in ((1, 0), (-1, 2)):
        with term.projection.register_forward_hook(
            lambda _, __, out, sign=sign: sign * wanted.mT.view_as(out)
        ):
            assert term(replace(seen, progress=0)).alignment["dino_source"] == pytest.approx(
                distance, abs=1e-5
            )


def noise(mean, deviation, size, seed):
    values = torch.randn(3, *size, generator=torch.Generator().manual_seed(seed))
    return (values * deviation + torch.tensor(mean).view(3, 1, 1)).round().clamp(0, 255).byte()


def test_restyling_gives_the_targets_moments_and_leaves_padding_alone():
    source = stack_images([noise([90, 100, 110], 25, size, 0) for size in ((60, 50), (40, 70))], 8)
    target = stack_images([noise([200, 60, 130], 12, size, 1) for size in ((45, 45), (90, 33))], 8)
    restyled = match_colours(source, target, cells=1)
    image = restyled[1, :, :40, :70].float()
    assert image.mean(dim=(1, 2)).tolist() == pytest.approx([200, 60, 130], abs=1)
    assert image.std(dim=(1, 2)).tolist() == pytest.approx([12] * 3, abs=1)
    assert (restyled[1, :, 40:] == PADDING_GREY).all()


def test_restyling_by_cells_follows_a_haze_that_thickens_upward():
    hazy = torch.cat([noise([220] * 3, 5, (32, 64), 0), noise([80] * 3, 30, (32, 64), 1)], dim=1)
    source, target = (
        stack_images([image], 8) for image in (noise([100] * 3, 30, (96, 64), 2), hazy)
    )
    restyled = match_colours(source, target, cells=4)[0].float()
    assert restyled[:, :12].mean() == pytest.approx(220, abs=3) and restyled[:, :12].std() < 8
    assert restyled[:, -12:].mean() == pytest.approx(80, abs=3)


def test_a_monochrome_target_takes_the_colour_out():
    image = noise([90, 100, 110], 25, (40, 40), 0)
    target = stack_images([image[:1].expand(3, -1, -1), image], 8)
    grey, coloured = match_colours(stack_images([image, image], 8), target, cells=4)
    assert (grey == grey[0]).all() and torch.equal(coloured, image)


def test_restyling_reaches_the_last_column_of_a_zoomed_image():
    batch = stack_images([noise([200] * 3, 5, (40, 40), 0)], 8)
    assert match_colours(replace(batch, sizes=batch.sizes - 0.9), batch, cells=4).min() > 150


@pytest.mark.parametrize(
    ("colours", "contrast", "shift"),
    [
        ([[90] * 3, [110] * 3], 20, 1),  # the source's own look
        ([[95] * 3, [105] * 3], 20, 1),  # a part of it
        ([[130] * 3, [150] * 3], 20, ((40**2 + 10**2 + 4) / (10**2 + 4)) ** 0.5),
        ([[90] * 3, [110] * 3], 10, None),
        ([[83, 90, 97], [103, 110, 117]], 20, None),  # a tint that is small beside the brightness
    ],
)
def test_only_a_target_with_another_look_is_imitated(colours, contrast, shift):
    def batches(means, deviation):
        board = deviation * (torch.arange(64) % 2 * 2 - 1).expand(3, 60, 64)
        return [stack_images([(torch.tensor(m).view(3, 1, 1) + board).byte()], 32) for m in means]

    source, target = batches([[90] * 3, [110] * 3], 20), batches(colours, contrast)
    term, restored = (RestyleSettings(share=1, least_shift=1.5).build(None) for _ in range(2))
    with torch.autocast("cpu", torch.bfloat16):
        term.survey(None, source, target)
    restored.load_state_dict(term.state_dict())
    assert restored.shift == pytest.approx(shift, rel=0.01) if shift else restored.shift > 3
    restyled, _ = restored.augment(source[0], target[1])
    assert torch.equal(restyled.pixels, source[0].pixels) == (shift == 1)


def surveyed(source_sides, target_sides):
    def predict(sides):
        boxes = torch.tensor([[0.0, 0, side, side] for side in sides]).view(-1, 4)
        return [Detections(boxes, torch.ones(len(sides)), torch.zeros(len(sides)).long())]

    term = RescaleSettings().build(None)
    term.survey(SimpleNamespace(predict=predict), [source_sides], [target_sides])
    return term.factor


def test_the_scale_estimate_is_not_fooled_by_a_class_with_two_usual_sizes():
    assert surveyed([9] * 17 + [80] * 3, [9] * 19 + [80]) == 1


def test_the_scale_estimate_sees_a_zoom_but_not_missed_small_objects():
    sides = list(range(4, 44))
    assert surveyed(sides, [0.6 * side for side in sides]) == pytest.approx(0.6)
    assert surveyed(sides, [9 * side for side in sides]) == 2
    assert surveyed(sides, sides[25:]) == surveyed(sides, []) == surveyed([], []) == 1


@given(factor=st.floats(0.5, 2), seed=st.integers(0, 99))
@settings(max_examples=40, deadline=None, derandomize=True)
def test_boxes_follow_their_pixels_through_a_zoom_and_a_crop(factor, seed):
    image = torch.zeros(3, 96, 128, dtype=torch.uint8)
    image[:, 20:60, 70:120] = 255
    batch = replace(stack_images([image], 8), targets=targets_of([([70, 20, 120, 60], 0)]))
    torch.manual_seed(seed)
    moved = resized(batch, factor)
    moved = cropped(moved, (96, 128)) if factor > 1 else moved
    rows, columns = (moved.pixels[0, 0] > 127).nonzero().T
    if len(rows) and (moved.targets.is_object | moved.targets.is_ignored).item():
        seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert moved.targets.boxes[0, 0].tolist() == pytest.approx(list(map(int, seen)), abs=1)
    share = len(rows) / (2000 * resized(batch, factor).sizes.prod() / batch.sizes.prod())
    assert abs(share - 0.5) < 0.05 or moved.targets.is_object.item() == (share > 0.5)


def test_the_strong_view_changes_pixels_only_and_not_the_plain_batch():
    term, source = model_of("source_only_strong").terms["strong"], random_batch(0, objects=(4, 3))
    before = source.pixels.clone()
    torch.manual_seed(0)
    changed, target = term.augment(source, None)
    assert (
        target is None and changed.targets is source.targets and torch.equal(source.pixels, before)
    )
    assert not torch.equal(changed.pixels, before) and changed.pixels.stride() == before.stride()


@pytest.mark.parametrize("seed", range(4))
def test_the_batched_strong_view_equals_torchvisions_on_each_image(seed):
    settings = {"strong.greyscale": 0.3, "input.size": 600}
    term = model_of("source_only_strong", settings).terms["strong"]
    each = [
        v2.RandomApply([term.jitter], 0.8),
        v2.RandomGrayscale(0.3),
        v2.RandomApply([term.blur]),
    ]
    batch, reference = random_batch(seed), v2.Compose(each + term.erasings)
    torch.manual_seed(seed)
    expected = torch.stack([reference(image / 255).clamp(0, 1) * 255 for image in batch.pixels])
    torch.manual_seed(seed)
    assert (term.augment(batch, None)[0].pixels - expected).abs().max() < 0.51


def test_inversion_makes_negatives():
    settings = {"strong": {"invert": 1, "jitter": 0, "greyscale": 0, "blur": 0, "erasing": 0}}
    term, batch = model_of("source_only_strong", settings).terms["strong"], random_batch(0)
    assert torch.equal(term.augment(batch, None)[0].pixels, 255 - batch.pixels)
