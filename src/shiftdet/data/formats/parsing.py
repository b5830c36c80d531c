"""JSON, XML and numbers, with messages that name the file."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import msgspec
import msgspec.inspect

from shiftdet.data import files
from shiftdet.data.dataset import fold
from shiftdet.errors import ShiftdetError

MAX_XML_DEPTH = 64
XML_CHUNK = 1 << 20


@lru_cache(maxsize=4096)
def squash(key: str) -> str:
    """The form in which keys are compared: `File_Name` and `fileName` are `filename`."""
    return re.sub(r"[\W_]", "", fold(key))


def decode[T](data: bytes | msgspec.Raw, kind: type[T], path: Path, what: str) -> T:
    """Decode `data` from `path`, which should be `what`. Numbers may be quoted."""
    try:
        with files.naming(path):
            return msgspec.json.decode(data, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise ShiftdetError(f"{path} is not {what}: {error}. Correct or export it again.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise _invalid_json(path, error) from None


def decode_loosely[T](
    data: bytes | msgspec.Raw, kind: type[T], path: Path, what: str, **synonyms: str
) -> T:
    """The same, with keys in any case or spelling. `synonyms` lists a field's other names."""
    spellings = _spellings(kind, *synonyms.items())  # type: ignore[arg-type]

    def respell(record: dict[str, Any]) -> dict[str, Any]:
        respelt = {spellings.get(squash(key), key): value for key, value in record.items()}
        # Where two keys mean one field, the one spelt like the field wins.
        return respelt if len(respelt) == len(record) else respelt | record

    try:
        with files.naming(path):
            data = msgspec.json.encode(json.loads(bytes(data).decode(), object_hook=respell))
    except (ValueError, RecursionError, OverflowError) as error:
        raise _invalid_json(path, error) from None
    return decode(data, kind, path, what)


@cache
def _spellings(kind: type, *synonyms: tuple[str, str]) -> dict[str, str]:
    others = {squash(other): name for name, words in synonyms for other in words.split()}
    names = list(_fields(msgspec.inspect.type_info(kind)))
    return others | {squash(name): name for name in reversed(names)}


def _fields(kind: msgspec.inspect.Type) -> Iterator[str]:
    """The names of the fields of every struct within a type."""
    for field in getattr(kind, "fields", ()):
        yield from (field.name, *_fields(field.type))
    items = (getattr(kind, name, None) for name in ("item_type", "value_type"))
    for inner in (*getattr(kind, "types", ()), *filter(None, items)):
        yield from _fields(inner)


def _invalid_json(path: Path, error: Exception) -> ShiftdetError:
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
    return ShiftdetError(f"{path} is not valid JSON in UTF-8: {cause}. Correct or export it again.")


def xml_children(file: Path, root: str, what: str) -> Iterator[Element]:
    """The children of the element `root`, one at a time. Tags and attributes are in lower case."""
    builder, parser = TreeBuilder(), expat.ParserCreate()
    open_elements: list[Element] = []
    complete: list[Element] = []

    def start(tag: str, attributes: dict[str, str]) -> None:
        if not open_elements and tag.lower() != root:
            raise ShiftdetError(f"{file} is not {what}: it has no <{root}>. Remove it.")
        if len(open_elements) == MAX_XML_DEPTH:
            raise ShiftdetError(f"{file} is nested over {MAX_XML_DEPTH} deep. Export it again.")
        lowered = {key.lower(): value for key, value in attributes.items()}
        open_elements.append(builder.start(tag.lower(), lowered))

    def end(tag: str) -> None:
        builder.end(tag.lower())
        element = open_elements.pop()
        if len(open_elements) == 1:
            complete.append(element)
            open_elements[0].remove(element)

    def refuse_entity(*_: object) -> NoReturn:
        raise ShiftdetError(f"{file} declares XML entities, which are refused. Remove them.")

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler, parser.EntityDeclHandler = builder.data, refuse_entity
    text = files.read_utf8(file).lstrip()
    for at in range(0, len(text) + 1, XML_CHUNK):
        try:
            parser.Parse(text[at : at + XML_CHUNK], at + XML_CHUNK > len(text))
        except (expat.ExpatError, ValueError, LookupError) as error:
            raise ShiftdetError(f"{file} is not valid XML: {error}. Correct it.") from None
        yield from complete
        complete.clear()


def numbers(words: Sequence[str], place: str) -> list[float]:
    """Numbers with a decimal point or a decimal comma."""
    try:
        return [float(word.replace(",", ".")) for word in words]
    except ValueError:
        raise ShiftdetError(
            f"{place}: expected numbers, found '{' '.join(words)[:80]}'. Correct it."
        ) from None
