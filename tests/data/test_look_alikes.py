"""Layouts in which the wrong images or no labels could be read without a word."""

import io
import struct

import layouts
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from layouts import boxes_of, coco_document, in_order, save, save_images
from PIL import Image

from shiftdet.data.domains import read_domains
from shiftdet.data.images import read_image
from shiftdet.data.reading import read_dataset
from shiftdet.errors import ShiftdetError


def test_a_coco_file_gets_its_own_folder_or_none(tmp_path):
    for name in ("day", "night"):
        save_images(tmp_path / f"{name}_images")
    for name in ("day", "night", "dusk"):
        save(tmp_path / f"{name}.json", coco_document())
    assert read_dataset(tmp_path / "night.json").root.name == "night_images"
    with pytest.raises(ShiftdetError, match="each of day_images, night_images"):
        read_dataset(tmp_path / "dusk.json")


def test_masks_beside_a_coco_files_images_are_no_rival(tmp_path):
    for name in ("imgs", "masks"):
        save_images(tmp_path / name)
    assert read_dataset(save(tmp_path / "annotations.json", coco_document())).root.name == "imgs"


def test_labels_of_a_split_are_found_under_another_spelling_and_never_pooled(tmp_path):
    for root, labels in (("spelt", "labels/val"), ("pooled", "labels")):
        save_images(tmp_path / root / "images" / "valid")
        layouts.write_yolo_labels(tmp_path / root / labels)
    assert read_dataset(f"{tmp_path}/spelt:val").labelled
    save(tmp_path / "spelt" / "data.yaml", f"val: images/valid\nnames: {[*layouts.CLASSES]}")
    assert boxes_of(read_dataset(f"{tmp_path}/spelt:val")) == in_order()
    with pytest.raises(ShiftdetError, match="images are in splits"):
        read_dataset(f"{tmp_path}/pooled:val")


def test_a_lost_yolo_split_does_not_become_the_training_images(tmp_path):
    save_images(tmp_path / "images")
    layouts.write_yolo_labels(tmp_path / "labels")
    save(
        tmp_path / "data.yaml", f"train: images\nval: ../night/images\nnames: {[*layouts.CLASSES]}"
    )
    assert boxes_of(read_dataset(f"{tmp_path}:train")) == in_order()
    with pytest.raises(ShiftdetError, match=r"val images at '\.\./night/images'"):
        read_dataset(f"{tmp_path}:val")
    names = f"names: {[*layouts.CLASSES]}"
    save(tmp_path / "data.yaml", f"path: /gone\ntrain: images\nval: ./images/\n{names}")
    assert boxes_of(read_dataset(f"{tmp_path}:val")) == in_order()
    save(tmp_path / "data.yaml", f"train: /day/images\nval: /night/images\n{names}")
    with pytest.raises(ShiftdetError, match="val images at '/night/images'"):
        read_dataset(f"{tmp_path}:val")


def test_yolo_labels_from_numpy_are_recognised_after_many_empty_ones(tmp_path):
    for name in [*(f"background{n}" for n in range(60)), "car"]:
        layouts.save_image(tmp_path / "set" / f"{name}.jpg")
        np.savetxt(tmp_path / "set" / f"{name}.txt", [[1, 0.5, 0.5, 0.5, 0.5]] * (name == "car"))
    save(tmp_path / "classes.txt", "bus\ncar")
    dataset = read_dataset(tmp_path / "set")
    assert (dataset.classes, dataset.all_objects.labels.tolist()) == (("bus", "car"), [1])
    assert [finding.file for finding in dataset.findings] == [str(tmp_path / "classes.txt")]


def test_a_voc_list_of_a_domain_is_a_split(tmp_path):
    lists = layouts.write_voc(tmp_path) / "ImageSets" / "Main"
    for name, text in (("val", "a\nb\n"), ("night_val", "b\n"), ("car_val", "a  1\nb -1\n")):
        save(lists / f"{name}.txt", text)
    assert len(read_dataset(f"{tmp_path}:night_val")) == 1
    with pytest.raises(ShiftdetError, match="no split 'car_val'"):
        read_dataset(f"{tmp_path}:car_val")


def test_coco_boxes_in_fractions_are_refused(tmp_path):
    document = coco_document()
    for annotation in document["annotations"]:
        annotation["bbox"] = [value / layouts.WIDTH for value in annotation["bbox"]]
    with pytest.raises(ShiftdetError, match="fractions"):
        read_dataset(save(layouts.write_coco(tmp_path) / "annotations.json", document))


def test_what_else_lies_among_target_images_is_not_taken_for_them(tmp_path):
    source, target = layouts.write_coco(tmp_path / "source"), tmp_path / "target"
    save_images(target)
    save_images(target / "$RECYCLE.BIN")
    save_images(target / "drawn", suffix=".jpg.boxes.jpg")
    pq.write_table(pa.table({"weather": ["fog"]}), target / "metadata.parquet")
    assert len(read_domains(source, target, None).target) == len(layouts.SCENE)
    with pytest.raises(ShiftdetError, match=r"metadata\.parquet"):
        read_domains(source, None, target)


def test_a_turned_photo_with_a_mistyped_tag_is_read():
    orientation = struct.pack("<HHII", 274, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    Image.new("RGB", (8, 4)).save(photo := io.BytesIO(), "JPEG", exif=exif)
    assert read_image(photo).shape == (3, 8, 4)
