"""Decoding images as a viewer shows them. Pillow does it: torchvision deprecated its decoders."""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

from shiftdet.errors import ShiftdetError

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile
    from torch import Tensor

MAX_PIXELS = 80_000_000
MAX_PAGES = 1000  # A page is found by passing over all those before it.
# Named, so that a mislabelled file cannot reach a plugin that starts another program (EPS).
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".jfi", ".pjpeg", ".pjp", ".mpo", ".png", ".apng"}
    | {".tif", ".tiff", ".bmp", ".webp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".avif"}
    | {".jp2", ".j2k", ".j2c", ".jpf", ".jpx"}
)
PAGE_NAME = re.compile(r"(.*)#([1-9]\d{0,3})(\.\w+)", re.DOTALL)
OVERVIEW_OR_MASK = 0b101  # The bits of a TIFF's NewSubfileType that mark what is no page.
DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")  # Pillow's names for 16 bits a channel.
OUTLIERS = 0.001  # The fraction of values at each end that may lie outside the stretched range.


class UnreadableImage(ShiftdetError):
    def __init__(self, path: Path | BinaryIO, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"Cannot read the image {self.path}: {self.cause}. Replace or remove the file."


class ImageFacts(NamedTuple):
    height: int  # As a viewer shows it, like the width.
    width: int
    orientation: int  # EXIF: 1 is upright; 5 to 8 swap height and width.
    digest: int
    pages: int  # Of a TIFF.
    frames: int  # Of an animation.


def page_names(folder: Path, name: str) -> list[str]:
    """The images that a file holds. Page 2 of `stack.tif` goes by `stack#2.tif`."""
    stem, _, suffix = name.rpartition(".")
    pages = 1
    if suffix.lower() in ("tif", "tiff"):
        with suppress(UnreadableImage), open_image(folder / name) as image:  # Reported when read.
            pages = sum(_pages(image))
    return [name, *(f"{stem}#{page}.{suffix}" for page in range(2, pages + 1))]


def file_and_page(path: Path | str) -> tuple[str, int]:
    """The file that holds the image of this name, and its page there, counted from 1."""
    named = PAGE_NAME.fullmatch(str(path)) if "#" in str(path) else None
    if named and not os.path.exists(path):  # noqa: PTH110 - Path.exists fails on a long name.
        return named[1] + named[3], int(named[2])
    return str(path), 1


@contextmanager
def open_image(path: Path | BinaryIO) -> Iterator[ImageFile]:
    """Open an image within the size limit. Failures inside the block name the file."""
    file, page = file_and_page(path) if isinstance(path, Path) else (path, 1)
    try:
        with Image.open(file, formats=FORMATS) as image:
            if page > 1 and not any(islice(_pages(image), page - 1, None)):
                raise ValueError(f"the file has no page {page}")
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UnreadableImage(path, f"over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise UnreadableImage(path, "not an image of a known kind") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UnreadableImage(path, getattr(error, "strerror", None) or str(error)) from error


def is_image(path: Path) -> bool:
    """Whether the file starts like an image, whatever its name."""
    try:
        with open_image(path):
            return True
    except UnreadableImage:
        return False


def to_rgb(image: Image.Image | np.ndarray) -> Image.Image:
    """The 8-bit RGB picture that a detector sees. An array is [H, W] or [H, W, channels].

    Pixels of any other type than uint8 go through `stretch`.
    """
    if isinstance(image, Image.Image) and image.mode.startswith(("I", "F")):
        image = np.asarray(image)
    if isinstance(image, np.ndarray):
        if image.ndim == 3:  # Without any alpha channel.
            image = image[..., :3] if image.shape[2] >= 3 else image[..., 0]
        image = Image.fromarray(image if image.dtype == np.uint8 else stretch(image))
    elif image.mode == "P":
        image = image.convert("RGBA")  # Straight to RGB warns about transparent entries.
    return image if image.mode == "RGB" else image.convert("RGB")


def stretch(values: np.ndarray) -> np.ndarray:
    """Spread the band of values that an image uses over 0 to 255, all channels alike.

    The band leaves out the darkest and brightest 0.1%, so that hot and dead pixels do not set it,
    but takes in every patch of 3 by 3 pixels, so that a small warm object does.
    """
    values = values.astype(np.float32)
    if not (finite := np.isfinite(values)).all():
        values[~finite] = values[finite].min() if finite.any() else 0
    skipped = min(max(int(values.size * OUTLIERS), 3), (values.size - 1) // 2)
    ranks = [skipped, values.size - 1 - skipped]
    low, high = np.partition(values, ranks, axis=None)[ranks].tolist()
    low = float(_over_patches(np.maximum, values).min(initial=low))
    high = float(_over_patches(np.minimum, values).max(initial=high))
    if low == high:  # A blank frame is grey, and any speck on it black or white.
        return (127.5 + 127.5 * np.sign(values - low)).astype(np.uint8)
    return ((values.clip(low, high) - low) / (high - low) * 255).round().astype(np.uint8)


def read_picture(path: Path | BinaryIO, shrink_to: int | None = None) -> Image.Image:
    """The image in RGB, turned as its EXIF tag says.

    If the caller will `shrink_to` a short side, a large JPEG may come smaller, and much sooner.
    """
    with open_image(path) as image:
        if shrink_to:
            image.draft(None, (2 * shrink_to,) * 2)  # at twice the size, no loss shows
        if not any(DEEP_COLOUR.search(str(tile.args)) for tile in image.tile[:1]):
            return to_rgb(_upright(image))
        upper = np.asarray(_upright(image)).astype(np.uint16)
    # Pillow keeps the upper byte of 16-bit colour. With the byte order swapped, the lower.
    with open_image(path) as image:
        image.tile = [tile._replace(args=_swap_bytes(tile.args)) for tile in image.tile]
        return to_rgb(upper << 8 | np.asarray(_upright(image)))


def read_image(path: Path | BinaryIO, shrink_to: int | None = None) -> Tensor:
    """The same as uint8 [3, H, W]. Memory is channels-last."""
    import torch  # Checking data needs no torch, and starts seconds sooner without it.

    return torch.from_numpy(np.array(read_picture(path, shrink_to))).permute(2, 0, 1)


def copy_image(path: Path, copy: Path) -> None:
    """Copy an image's file or, of a TIFF with several pages, that page alone."""
    with open_image(path) as image:
        is_page = image.format == "TIFF" and getattr(image, "is_animated", False)
    if is_page:
        read_picture(path).save(copy, "TIFF")
    else:
        shutil.copyfile(path, copy)


def image_size(path: Path | BinaryIO) -> tuple[int, int]:
    """Height and width as a viewer shows the image. Of a JPEG, only the header is read."""
    with open_image(path) as image:
        return _size_and_orientation(image)[:2]


def inspect_image(path: Path) -> ImageFacts:
    """Decode the whole file, so that a truncated one is found now and not hours into training."""
    with open_image(path) as image:
        height, width, orientation = _size_and_orientation(image)
        image.draft(None, (1, 1))  # A JPEG is read to its end, at an eighth of the size.
        image.load()
        if image.mode == "LAB":
            to_rgb(image)
        pages = frames = 1
        if file_and_page(path)[1] > 1:
            digest = hashlib.sha256(image.tobytes()).digest()
        else:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
            if image.format == "TIFF":
                pages = sum(_pages(image))
            elif image.format != "MPO":  # A photo's further frames are previews and depth maps.
                frames = getattr(image, "n_frames", 1)
    return ImageFacts(height, width, orientation, int.from_bytes(digest[:8]), pages, frames)


def _size_and_orientation(image: Image.Image) -> tuple[int, int, int]:
    width, height = image.size
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if orientation in (5, 6, 7, 8) and image.format != "TIFF":  # Pillow turns TIFFs itself.
        width, height = height, width
    return height, width, int(orientation) if orientation in range(9) else 1


def _pages(image: Image.Image) -> Iterator[bool]:
    """Turn to each page of a TIFF in order."""
    try:
        for index, page in enumerate(ImageSequence.Iterator(image)):
            if index == MAX_PAGES:
                raise ValueError(f"over the limit of {MAX_PAGES:,} pages; split the stack")
            kind = getattr(page, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0)
            if index == 0 or not kind & OVERVIEW_OR_MASK:
                yield True
    except (TypeError, KeyError) as error:  # How Pillow meets a later page that is cut off.
        raise ValueError(f"a page is damaged: {error}") from error


def _upright(image: Image.Image) -> Image.Image:
    # Once read, the tags are dropped. Pillow would write them anew, and fail on a mistyped one.
    image.getexif()
    image.info.pop("exif", None)
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _swap_bytes(decoder_arguments: Any) -> tuple:
    mode, *rest = decoder_arguments if isinstance(decoder_arguments, tuple) else [decoder_arguments]
    is_big = mode[-1] == "B" or (mode[-1] == "N" and sys.byteorder == "big")
    return (mode[:-1] + ("L" if is_big else "B"), *rest)


def _over_patches(extreme: np.ufunc, values: np.ndarray) -> np.ndarray:
    """The minimum or maximum of every patch of 3 by 3 pixels."""
    rows = extreme(extreme(values[:-2], values[1:-1]), values[2:])
    return extreme(extreme(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])
