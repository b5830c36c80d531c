"""Typed JSON decoding with messages that name the file."""

from pathlib import Path
from typing import TypeVar

import msgspec

from shiftdet.data.files import naming
from shiftdet.errors import ShiftdetError

T = TypeVar("T")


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
