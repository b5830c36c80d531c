import pytest
import timm
import torch
import torchvision
from builders import random_batch, targets_of
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torchvision.models.detection._utils import BoxCoder, Matcher

from shiftdet.detectors import boxes
from shiftdet.detectors.backbones.convolutional import ConvBackbone, ConvSettings
from shiftdet.detectors.fcos import FcosSettings
from shiftdet.detectors.rcnn.faster_rcnn import FasterRcnnSettings
from shiftdet.detectors.rcnn.proposals import (
    AnchorScores,
    ProposalNetwork,
    ProposalSettings,
    propose,
)
from shiftdet.detectors.rcnn.roi_align import roi_align
from shiftdet.detectors.structures import FeatureMap
from shiftdet.errors import ShiftdetError

quick = settings(max_examples=20, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**31)
RESNET = {"name": "test_resnet", "taps": ("layer2", "layer3"), "frozen_through": "layer1"}


def random_boxes(*shape, extent=100.0):
    corners = torch.rand(*shape, 2) * extent
    return torch.cat([corners, corners + 1 + torch.rand(*shape, 2) * extent / 2], dim=-1)


@quick
@given(seeds, st.integers(1, 12), st.integers(1, 12))
def test_roi_align_and_its_gradient_equal_torchvisions(seed, height, width):
    torch.manual_seed(seed)
    values, rois = torch.randn(2, 3, height, width, requires_grad=True), random_boxes(2, 5) - 15
    ours = roi_align(FeatureMap(values, 8), rois).view(10, 7, 7, 3).permute(0, 3, 2, 1)
    theirs = torchvision.ops.roi_align(values, list(rois), 7, 1 / 8, 2, aligned=True)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    weights = torch.randn_like(theirs)
    gradients = [torch.autograd.grad(pooled, values, weights) for pooled in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)


@quick
@given(seeds)
def test_box_arithmetic_equals_torchvisions(seed):
    torch.manual_seed(seed)
    first, second = random_boxes(6), random_boxes(6)
    deltas = boxes.encode(first, second)
    torch.testing.assert_close(deltas, BoxCoder((1, 1, 1, 1)).encode_single(first, second))
    torch.testing.assert_close(boxes.decode(deltas, second), first, atol=1e-3, rtol=0)
    iou, _ = boxes.overlaps(targets_of([(box.tolist(), 0) for box in first]), second[None])
    torch.testing.assert_close(iou[0], torchvision.ops.box_iou(first, second))


@quick
@given(st.integers(0, 30), st.integers(0, 30))
def test_sampling_keeps_the_quota_and_fills_up_with_negatives(positives, negatives):
    kind = torch.tensor([[1] * positives + [2] * negatives + [0] * 3])
    chosen, filled = boxes.sample(kind == 1, kind == 2, count=16, quota=4)
    expected = [1] * min(positives, 4) + [2] * negatives
    assert kind[0, chosen[filled]].tolist() == expected[:16]
    assert len(set(chosen[filled].tolist())) == filled.sum()


@quick
@given(seeds, st.integers(1, 400))
def test_proposals_are_those_of_suppression_over_all_boxes(seed, count):
    torch.manual_seed(seed)
    anchors, logits = random_boxes(1, 400) / 4 + torch.tensor([0, 0, 30, 30]), torch.randn(1, 400)
    scored = AnchorScores(anchors, logits, torch.zeros(1, 400, 4), torch.ones(1, 400).bool())
    found, filled = propose(scored, torch.tensor([[200.0, 200]]), (400, count))
    kept = torchvision.ops.nms(anchors[0], logits[0], 0.7)[:count]
    torch.testing.assert_close(found[filled], anchors[0, kept])


@quick
@given(seeds)
def test_anchors_are_labelled_as_by_torchvisions_matcher(seed):
    torch.manual_seed(seed)
    network = ProposalNetwork(ProposalSettings(sampled_anchors=10_000), 4, pixel_scale=0.25)
    scored = network(FeatureMap(torch.randn(1, 4, 10, 10), 16), torch.tensor([[160.0, 160]]))
    objects = random_boxes(4)
    chosen, filled, positive, _ = network.sample(
        scored, targets_of([(b.tolist(), 0) for b in objects])
    )
    iou = torchvision.ops.box_iou(objects, scored.anchors[0])
    matches = Matcher(0.7, 0.3, allow_low_quality_matches=True)(iou)
    assert set(chosen[positive].tolist()) == set(torch.where(matches >= 0)[0].tolist())
    assert set(chosen[filled & ~positive].tolist()) == set(torch.where(matches == -1)[0].tolist())


def test_the_backbone_gives_timms_features_with_its_norms_frozen(tmp_path):
    network = timm.create_model("test_resnet")
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                values.data.uniform_(0.5, 1.5)
    save_file(network.state_dict(), tmp_path / "initial.safetensors")
    chosen = ConvSettings(**RESNET, weights=str(tmp_path / "initial.safetensors"))
    backbone, batch = chosen.build(pretrained=True).train(), random_batch(0)

    expected = network.eval().forward_intermediates(
        (batch.pixels / 255 - 0.5) / 0.5, indices=[2, 3], intermediates_only=True
    )
    stages = backbone(batch).stages
    torch.testing.assert_close([stage.values for stage in stages], expected, atol=1e-3, rtol=1e-3)
    assert [stage.stride for stage in stages] == [8, 16]
    trained = {name for name, p in backbone.named_parameters() if p.requires_grad}
    assert trained and all(name.endswith("conv.weight") for name in trained)
    assert not backbone.stages[0][0].conv.weight.requires_grad


def test_only_the_norms_after_the_frozen_layers_can_be_trained():
    backbone = ConvSettings(**RESNET, train_norms=True).build(pretrained=False).train()
    before = {name: value.clone() for name, value in backbone.state_dict().items()}
    backbone(random_batch(0))
    moved = [name for name, value in backbone.state_dict().items() if not value.equal(before[name])]
    # The stem and layer1 are the first stage's first eleven layers.
    assert {name.split(".bn")[0] for name in moved if ".bn" in name} == {
        "stages.0.11",
        "stages.1.0",
    }
    assert not backbone.is_per_image


def test_initial_weights_that_do_not_match_stop_the_run_and_are_listed(tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    weights["stray.weight"] = weights.pop("bn1.weight")
    save_file(weights, tmp_path / "other.safetensors")
    with pytest.raises(ShiftdetError, match=r"(?s)other\.safetensors.*bn1\.weight.*stray\.weight"):
        ConvSettings(**RESNET, weights=str(tmp_path / "other.safetensors")).build(True)


@pytest.mark.parametrize("classes", [0, 7])
def test_initial_weights_may_have_any_classifier_or_none(classes, tmp_path):
    weights = timm.create_model("test_resnet", num_classes=classes).state_dict()
    save_file(weights, path := tmp_path / "initial.safetensors")
    backbone = ConvSettings(**RESNET, weights=str(path)).build(pretrained=True)
    assert torch.equal(backbone.stages[0][0].conv.weight, weights["conv1.0.weight"])

    del weights["layer2.0.conv1.weight"]
    save_file(weights, path)
    with pytest.raises(ShiftdetError, match=r"layer2\.0\.conv1\.weight"):
        ConvSettings(**RESNET, weights=str(path)).build(pretrained=True)


def test_an_unknown_tap_lists_the_layers():
    chosen = ConvSettings(name="test_resnet", pretrained=False)
    with pytest.raises(ShiftdetError, match=r"no layer 'features\.15'.*layer2\.0"):
        chosen.build(pretrained=True)


def test_the_published_vgg_forms():
    network = timm.create_model("vgg16").eval()
    rcnn = FasterRcnnSettings().build(
        ConvBackbone(network, ConvSettings()), classes=8, input_size=600
    )
    assert [(s.channels, s.stride) for s in rcnn.stage_shapes] == [(256, 4), (512, 8), (512, 16)]
    assert sum(not p.requires_grad for p in rcnn.parameters()) == 8  # conv1_1 to conv2_2

    # A box over a whole 7x7 map must reach fc7 as that map does in the ImageNet classifier.
    values, whole = torch.randn(1, 512, 7, 7), torch.tensor([[[0.0, 0, 112, 112]]])
    pooled = torchvision.ops.roi_align(values, list(whole), 7, 1 / 16, 2, aligned=True)
    ours = rcnn.fc7(rcnn.fc6(roi_align(FeatureMap(values, 16), whole)).relu()).relu()
    torch.testing.assert_close(ours[0], network.pre_logits(pooled).flatten(1), atol=1e-4, rtol=1e-3)

    fcos = FcosSettings().build(
        ConvBackbone(network, FcosSettings.backbone), classes=8, input_size=800
    )
    assert [stage.channels for stage in fcos.stage_shapes] == [256, 512, 512]
    assert [level.stride for level in fcos.level_shapes] == [8, 16, 32, 64, 128]
