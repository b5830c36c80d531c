import json
import logging
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import pytest
import torch
from builders import model_of
from PIL import Image
from runtimes import RUNTIMES

import shiftdet
from shiftdet.data.images import read_picture, to_rgb
from shiftdet.errors import ShiftdetError
from shiftdet.inference.inputs import as_tensor
from shiftdet.training.predictor import Predictor
from shiftdet.training.weights import save_weights

CLASSES = ["a", "b", "自行车"]
# At the model's own short side nothing is resampled, so the two must agree closely.
EXACT_SIZES = [(64, 101), (187, 64)]
RESAMPLED_SIZES = [(300, 420), (41, 50), (20, 400)]
PACKAGES = {"onnxruntime": "onnxruntime", "openvino": "openvino", "opencv": "cv2"}


def exported(folder, name, settings, **options):
    model = model_of(name, {"detector.max_detections": 20, "detector.min_score": 0, **settings})
    for key, values in model.detector.named_parameters():
        if "classifier" in key or key.startswith("output"):  # so that scores differ
            torch.nn.init.normal_(values, std=0.05)
    predictor = Predictor(model.detector, model.recipe, tuple(CLASSES), torch.device("cpu"))
    save_weights(predictor, folder / "model.safetensors")
    # With the handlers that pytest gives this logger, torch records a stack for every symbol.
    with patch.object(logging.getLogger("torch.__trace"), "handlers", []):
        return predictor, shiftdet.export(folder, out=folder / "new" / "model.onnx", **options)


def opened(runtime, path):
    pytest.importorskip(PACKAGES[runtime])
    return RUNTIMES[runtime](path)


@pytest.fixture(scope="module")
def photo(tiny_scenes):
    picture = read_picture(tiny_scenes.source / "images" / "00000.jpg")
    return lambda size: np.array(picture.resize(size[::-1]))


def fraction_found(wanted, boxes, scores, labels, pixels, score):
    """The fraction of PyTorch's detections that the runtime has too."""
    same = np.abs(wanted.boxes[:, None] - boxes).max(axis=-1) <= pixels
    same &= (wanted.labels[:, None] == labels) & (np.abs(wanted.scores[:, None] - scores) <= score)
    return same.any(axis=1).mean()


def assert_agrees(predictor, run, image, exact):
    wanted, found = predictor.predict_image(as_tensor(to_rgb(image))), run(image)
    assert len(wanted.scores) > 0
    if exact:
        assert len(found[1]) == len(wanted.scores)
        assert fraction_found(wanted, *found, pixels=0.01, score=1e-4) == 1
    else:  # the two resizers round a few pixels differently, which can swap near ties
        assert len(found[1]) == pytest.approx(len(wanted.scores), rel=0.1)
        assert fraction_found(wanted, *found, pixels=0.5, score=2e-3) >= 0.9


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("plain"), "source_only_fcos", {})


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_each_runtime_detects_what_pytorch_does_at_any_size(runtime, plain, photo):
    predictor, path = plain
    run = opened(runtime, path)
    for size in EXACT_SIZES + RESAMPLED_SIZES:
        assert_agrees(predictor, run, photo(size), exact=size in EXACT_SIZES)


def test_the_file_names_its_classes_and_nothing_of_this_machine(plain):
    metadata = {entry.key: entry.value for entry in onnx.load(plain[1]).metadata_props}
    assert json.loads(metadata["classes"]) == CLASSES
    assert json.loads(metadata["thresholds"]) == [0.4] * 3
    assert str(Path(shiftdet.__file__).parent).encode() not in plain[1].read_bytes()


# IDF and SFA change their detectors' forward pass, so they cover more than the plain ones.
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("source_only_fcos", {"detector.backbone.type": "vit"}, marks=pytest.mark.slow),
        ("idf", {}),
        pytest.param("sfa", {}, marks=pytest.mark.slow),
    ],
)
def test_the_other_networks_export(name, settings, photo, tmp_path):
    predictor, path = exported(tmp_path, name, settings)
    run = opened("onnxruntime", path)
    for size in EXACT_SIZES + RESAMPLED_SIZES:
        assert_agrees(predictor, run, photo(size), exact=size in EXACT_SIZES)


def test_tiles_and_16_bits_are_handled_as_predict_does(photo, tmp_path):
    settings = {"input.scale": 0.5, "input.tile": 96}
    predictor, path = exported(tmp_path, "source_only_fcos", settings, bits=16)
    for runtime in RUNTIMES:
        run = opened(runtime, path)
        for size in [(300, 420), (64, 100)]:
            frame = 7000 + 3 * photo(size)[..., :1].astype(np.uint16)
            frame[5, 5] = 65535  # a hot pixel
            assert_agrees(predictor, run, frame, exact=False)


def test_a_fixed_graph_takes_a_batch_and_has_no_nms_or_arithmetic_on_shapes(photo, tmp_path):
    options = {"size": (300, 420), "batch": 2, "nms": False}
    predictor, path = exported(tmp_path, "source_only_fcos", {}, **options)
    graph = onnx.load(path).graph
    assert not {"NonMaxSuppression", "NonZero", "Shape", "Loop"} & {n.op_type for n in graph.node}
    assert all(axis.dim_value for out in graph.output for axis in out.type.tensor_type.shape.dim)
    images = np.stack([photo((300, 420)), photo((300, 420))[::-1]])
    for runtime in RUNTIMES:
        for image, *found in zip(images, *opened(runtime, path)(images), strict=True):
            wanted = predictor.predict_image(as_tensor(Image.fromarray(image)))
            assert fraction_found(wanted, *found, pixels=0.5, score=2e-3) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "model.safetensors"}, r"\.onnx file"),
        ({"out": "theirs.onnx"}, "--overwrite"),
        ({"out": "s3://bucket/model.onnx"}, "URL"),
        ({"batch": 4}, "--no-nms"),
        ({"size": (0, 5)}, "--size"),
        ({"nms": False, "settings": {"input.tile": 64}}, "tiles"),
    ],
)
def test_a_mistake_is_refused_and_loses_nothing(options, message, weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "theirs.onnx").write_text("another model")
    with pytest.raises(ShiftdetError, match=message):
        shiftdet.export(weights, **{"out": "new.onnx"} | options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["another model"]
