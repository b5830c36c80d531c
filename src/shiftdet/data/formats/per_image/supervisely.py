"""Supervisely's JSON: `ann/a.jpg.json` beside `img/a.jpg`."""

import base64
import io
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from shiftdet.data import files
from shiftdet.data.formats.base import Box, Size, size_of
from shiftdet.data.formats.parsing import decode_loosely, squash
from shiftdet.data.formats.per_image.sidecars import Sidecars
from shiftdet.data.formats.shapes import Corners, extent_of
from shiftdet.data.images import UnreadableImage, image_size
from shiftdet.errors import ShiftdetError

PNG_BYTES = 1 << 24


class Points(msgspec.Struct, gc=False):
    exterior: list[tuple[float, float]]


class Bitmap(msgspec.Struct, gc=False):
    origin: tuple[float, float]
    data: str  # A PNG that is cropped to the object, compressed again, in base 64.


class Figure(msgspec.Struct, gc=False):
    class_title: str | int
    geometry_type: str = "polygon"
    points: Points | None = None
    bitmap: Bitmap | None = None


class Sides(msgspec.Struct, gc=False):
    height: float | None = None
    width: float | None = None


class Document(msgspec.Struct, gc=False):
    objects: list[Figure]
    size: Sides


@dataclass(frozen=True)
class Supervisely(Sidecars):
    format = "Supervisely"
    suffix = ".json"
    signature = re.compile(rb'(?is)\{.*?"\s*class_?Title\s*"\s*:')
    folder_names = (("img", "ann"),)

    def parse(self, file: Path) -> tuple[list[Box], Size]:
        document = decode_loosely(files.read_utf8(file), Document, file, "a Supervisely file")
        boxes = [Box(str(f.class_title), _corners(f, file)) for f in document.objects]
        return boxes, size_of(document.size.height, document.size.width)


def _corners(figure: Figure, file: Path) -> Corners | None:
    if figure.bitmap:
        try:
            png = zlib.decompressobj().decompress(base64.b64decode(figure.bitmap.data), PNG_BYTES)
            height, width = image_size(io.BytesIO(png))
        except ValueError, zlib.error, UnreadableImage:
            raise ShiftdetError(f"{file} has a damaged bitmap. Export it again.") from None
        x, y = figure.bitmap.origin
        return x, y, x + width, y + height
    if figure.points and squash(figure.geometry_type) in ("rectangle", "polygon"):
        x1, y1, x2, y2 = extent_of(figure.points.exterior)
        return x1, y1, x2 + 1, y2 + 1  # The points are pixels of the object.
    return None
