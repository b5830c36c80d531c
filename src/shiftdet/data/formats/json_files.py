"""Typed JSON decoding with messages that name the file."""

from pathlib import Path
from typing import TypeVar

import msgspec

from shiftdet.data.files import naming, read_utf8
from shiftdet.errors import ShiftdetError

T = TypeVar("T")
HEAD_BYTES = 1 << 16


def head(path: Path) -> bytes:
    """Enough of a file's start to tell its format."""
    return read_utf8(path, HEAD_BYTES).lstrip()


def decode(data: bytes | msgspec.Raw, kind: type[T], path: Path, what: str) -> T:
    """Decode `data` from `path`, which should be `what`. Numbers may be quoted."""
    try:
        with naming(path):
            return msgspec.json.decode(data, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise ShiftdetError(f"{path} is not {what}: {error}. Correct or export it again.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ShiftdetError(
            f"{path} is not valid JSON in UTF-8: {error}. Correct or export it again."
        ) from None
