"""Images as users have them."""

import numpy as np
import pytest
from layouts import boxes_of, coco_document, save, save_image
from PIL import Image

from shiftdet.data.images import read_image
from shiftdet.data.reading import read_dataset
from shiftdet.errors import ShiftdetError

ORANGE = (200, 120, 40)


def orange(mode):
    return Image.new("RGB", (8, 6), ORANGE).convert(mode, palette=Image.Palette.ADAPTIVE)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", Image.new("L", (8, 6), 90), (90, 90, 90)),
        ("bilevel.png", Image.new("1", (8, 6), 1), (255, 255, 255)),
        ("alpha.PNG", orange("RGBA"), ORANGE),
        ("palette.png", orange("P"), ORANGE),
        ("cmyk.JPG", orange("CMYK"), ORANGE),
        ("cmyk.tif", orange("CMYK"), ORANGE),
        ("deep.png", Image.new("I;16", (8, 6), 90 * 257), (90, 90, 90)),
        ("deep.tiff", Image.new("I;16", (8, 6), 90 * 257), (90, 90, 90)),
        ("twelve-bit.tif", Image.new("I;16", (8, 6), 90 * 16), (90, 90, 90)),
        ("eight-bit.png", Image.new("I;16", (8, 6), 90), (90, 90, 90)),
        ("big-endian.tif", Image.frombytes("I;16B", (8, 6), b"\x5a\x00" * 48), (90, 90, 90)),
        ("web.webp", orange("RGB"), ORANGE),
    ],
)
def test_every_kind_becomes_rgb(name, image, colour, tmp_path):
    image.save(tmp_path / name)
    pixels = read_image(read_dataset(tmp_path).path(0)).numpy()
    assert (pixels.shape, pixels.dtype) == ((3, 6, 8), np.uint8)
    np.testing.assert_allclose(pixels[:, 2, 3], colour, atol=3)


def test_float_images_and_other_files_are_refused(tmp_path):
    Image.new("F", (8, 6), 0.5).save(tmp_path / "depth.tif")
    with pytest.raises(ShiftdetError, match=r"depth\.tif .*not 8-bit or 16-bit"):
        read_dataset(tmp_path)
    with pytest.raises(ShiftdetError, match=r"page\.jpg: not an image"):
        read_image(save(tmp_path / "page.jpg", "<html>"))


def test_nested_folders_links_and_stray_files(tmp_path):
    for name in ("day 1/é.JPEG", "day 2/deep/er/x.png", "__MACOSX/day 1/y.jpg", ".thumbs/z.jpg"):
        save_image(tmp_path / name)
    for name in (".DS_Store", "Thumbs.db", "README.txt", "phone.HEIC"):
        save(tmp_path / name, "x")
    (tmp_path / "day 1/loop").symlink_to(tmp_path)
    dataset = read_dataset(tmp_path)
    assert dataset.table["file_name"].to_pylist() == ["day 1/é.JPEG", "day 2/deep/er/x.png"]
    assert [finding.file for finding in dataset.findings] == ["phone.HEIC"]
    assert not dataset.labelled
    assert read_dataset(dataset.path(0)).file_name(0) == "é.JPEG"


def bright_patch(path):
    rows, columns = np.nonzero(read_image(path)[0].numpy() > 120)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def rotated_coco(root, suffix, orientation, box, size):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save_image(root / f"a{suffix}", [("car", 8, 16, 48, 40)], exif=exif, quality=98)
    document = coco_document({"a": [("car", *(box or map(int, bright_patch(path))))]})
    height, width = size or read_image(path).shape[1:]
    document["images"][0] |= {"file_name": path.name, "height": height, "width": width}
    save(root / "annotations.json", document)
    return path


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_drawn_on_the_rotated_picture_stay(orientation, suffix, tmp_path):
    path = rotated_coco(tmp_path, suffix, orientation, None, None)
    dataset = read_dataset(tmp_path)
    assert dataset.size(0) == ((96, 64) if orientation > 4 else (64, 96))
    assert boxes_of(dataset)["a"] == [("car", *bright_patch(path))]


@pytest.mark.parametrize("orientation", range(5, 9))
def test_boxes_drawn_on_the_stored_pixels_are_turned(orientation, tmp_path):
    path = rotated_coco(tmp_path, ".jpg", orientation, (8, 16, 48, 40), (64, 96))
    dataset = read_dataset(tmp_path)
    assert boxes_of(dataset)["a"] == [("car", *bright_patch(path))]
    assert "turned" in dataset.findings[0].what


def test_a_stored_size_with_boxes_of_the_rotated_picture_is_refused(tmp_path):
    rotated_coco(tmp_path, ".jpg", 6, (10, 60, 30, 90), (64, 96))
    with pytest.raises(ShiftdetError, match=r"size disagrees.*a\.jpg"):
        read_dataset(tmp_path)
