"""Decoding images as a viewer shows them. Pillow does it: torchvision deprecated its decoders."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from shiftdet.errors import ShiftdetError

if TYPE_CHECKING:
    from torch import Tensor

MAX_PIXELS = 80_000_000
# Named, so that a mislabelled file cannot reach a plugin that starts another program (EPS).
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif"}
    | {".ppm", ".pgm", ".jp2", ".avif"}
)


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


@contextmanager
def open_image(path: Path | BinaryIO) -> Iterator[Image.Image]:
    """Open an image within the size limit. Failures inside the block name the file."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UnreadableImage(path, f"over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise UnreadableImage(path, "not an image of a known kind") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UnreadableImage(path, getattr(error, "strerror", None) or str(error)) from error


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips 16-bit values at 255, which turns the picture white.
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
            raise ValueError("its pixels are not 8-bit or 16-bit unsigned integers")
        # Cameras store 8 or 12 bits in 16, and the upper byte of those is black or nearly so.
        bits = next(bits for bits in (8, 12, 16) if values.max() < 1 << bits)
        image = Image.fromarray((values >> (bits - 8)).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")  # Straight to RGB warns about transparent entries.
    return image if image.mode == "RGB" else image.convert("RGB")


def read_picture(path: Path | BinaryIO, shrink_to: int | None = None) -> Image.Image:
    """The image in RGB, turned as its EXIF tag says.

    If the caller will `shrink_to` a short side, a large JPEG may come smaller, and much sooner.
    """
    with open_image(path) as image:
        if shrink_to:
            image.draft(None, (2 * shrink_to,) * 2)  # at twice the size, no loss shows
        # Once read, the tags are dropped. Pillow would write them anew, and fail on a mistyped one.
        image.getexif()
        image.info.pop("exif", None)
        ImageOps.exif_transpose(image, in_place=True)
        return to_rgb(image)


def read_image(path: Path | BinaryIO, shrink_to: int | None = None) -> "Tensor":
    """The same as uint8 [3, H, W]. Memory is channels-last."""
    import torch  # Checking data needs no torch, and starts seconds sooner without it.

    return torch.from_numpy(np.array(read_picture(path, shrink_to))).permute(2, 0, 1)


def inspect_image(path: Path) -> ImageFacts:
    """Decode the whole file, so that a truncated one is found now and not hours into training."""
    with open_image(path) as image, path.open("rb") as file:
        width, height = image.size
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        if orientation in (5, 6, 7, 8) and image.format != "TIFF":  # Pillow turns TIFFs itself.
            width, height = height, width
        image.draft(None, (1, 1))  # A JPEG is read to its end, at an eighth of the size.
        image.load()
        if image.mode in ("I", "F", "LAB"):
            to_rgb(image)
        digest = int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8])
    return ImageFacts(height, width, int(orientation) if orientation in range(9) else 1, digest)
