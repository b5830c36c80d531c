import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from builders import model_of
from torchvision.transforms.v2.functional import resize

import shiftdet
from shiftdet.data.images import read_image
from shiftdet.errors import ShiftdetError
from shiftdet.training.predictor import Predictor
from shiftdet.training.weights import save_weights

# At the model's own short side nothing is resampled, so the two must agree closely.
EXACT_SIZES = [(64, 64), (64, 101), (187, 64)]
RESAMPLED_SIZES = [(300, 420), (41, 50), (20, 400)]
# Its first block and its pools take another path in an export.
VGG = {"detector.backbone": {"name": "vgg16", "taps": ["features.16", "features.23"]}}


def share_found(wanted, boxes, scores, labels, pixels, score):
    """The share of PyTorch's detections that ONNX Runtime has too."""
    same = np.abs(wanted.boxes[:, None] - boxes).max(axis=-1) <= pixels
    same &= (wanted.labels[:, None] == labels) & (np.abs(wanted.scores[:, None] - scores) <= score)
    return same.any(axis=1).mean()


# IDF and SFA change their detectors' forward pass, so they cover more than the plain ones.
@pytest.mark.parametrize(("name", "more"), [("source_only_fcos", VGG), ("idf", {}), ("sfa", {})])
def test_onnx_runtime_detects_what_pytorch_does_at_other_sizes(name, more, tiny_scenes, tmp_path):
    model = model_of(name, {"detector.max_detections": 20, **more})
    for key, values in model.detector.named_parameters():
        if "classifier" in key:  # so that scores differ, and some are high
            torch.nn.init.normal_(values, std=0.05)
    predictor = Predictor(model.detector, model.recipe, ("a", "b", "自行车"), torch.device("cpu"))
    save_weights(predictor, tmp_path / "model.safetensors")
    path = shiftdet.export(tmp_path, out=tmp_path / "new" / "model.onnx")
    assert str(Path(shiftdet.__file__).parent).encode() not in path.read_bytes()

    session = onnxruntime.InferenceSession(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == [
        "a",
        "b",
        "自行车",
    ]
    photo = read_image(tiny_scenes.source / "images" / "00000.jpg")
    for size in EXACT_SIZES + RESAMPLED_SIZES:
        image = resize(photo, size)
        wanted = predictor.predict_image(image)
        found = session.run(
            ["boxes", "scores", "labels"], {"image": image.permute(1, 2, 0).numpy()}
        )
        assert len(found[1]) == len(wanted.scores) > 0
        if size in EXACT_SIZES:
            assert share_found(wanted, *found, pixels=0.01, score=1e-4) == 1
        else:  # the two resizers round a few pixels differently, which can swap near ties
            assert share_found(wanted, *found, pixels=0.5, score=2e-3) >= 0.9


def test_export_never_replaces_the_weights(tmp_path):
    with pytest.raises(ShiftdetError, match=r"\.onnx file"):
        shiftdet.export(tmp_path, out=tmp_path / "model.safetensors")
