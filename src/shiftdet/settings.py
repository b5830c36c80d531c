"""Settings: from YAML and KEY=VALUE text to typed dataclasses, and the checks that they share."""

import dataclasses
import difflib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, get_type_hints

import yaml

from shiftdet.errors import ShiftdetError

MAX_FILE_BYTES = 1_000_000
MAX_VALUES = 100_000  # with aliases expanded
# Under these keys all is a class's name: a dot does not nest, and 007 or yes is text.
CLASS_NAMES = re.compile(r"(^|\.)data\.(rename|ignore|classes)(\.|$)")
POOLED = "data.ignore"  # a second list adds to the first


def parse[T](cls: type[T], values: Any, section: str = "") -> T:
    """Build a settings dataclass from plain values. `section` is its name in messages."""
    import msgspec  # here, so that dataclasses built in code need no more than torch's packages

    values = _completed(cls, values, section)
    try:
        # Not strict, because YAML reads 1e-3 as text.
        return msgspec.convert(values, cls, strict=False)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$")
        key = (section + where.rstrip("`")).lstrip(".")
        raise ShiftdetError(f"The setting {key!r} has a wrong value. {problem}.") from error


def _completed(cls: Any, values: Any, section: str) -> Any:
    """Refuse unknown keys, and lay each section over its field's default, not over its class's."""
    if not isinstance(values, Mapping):
        return values  # the conversion reports the wrong type
    prefix = f"{section}." if section else ""
    hints = get_type_hints(cls)
    fields, completed = {field.name: field for field in dataclasses.fields(cls)}, dict(values)
    for key, value in values.items():
        if key not in fields:
            raise unknown("setting", f"{prefix}{key}", [prefix + name for name in fields])
        if dataclasses.is_dataclass(hints[key]) and isinstance(value, Mapping):
            default: Any = fields[key].default
            given = {} if default is dataclasses.MISSING else dataclasses.asdict(default)
            completed[key] = _completed(hints[key], merge(given, value, prefix + key), prefix + key)
    return completed


def unknown(kind: str, name: str, known: Iterable[str]) -> ShiftdetError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {', '.join(choices)}."
    return ShiftdetError(f"Unknown {kind} {name!r}. {remedy}")


def require(condition: object, message: str) -> None:
    if not condition:
        raise ShiftdetError(message)


def require_positive(settings: object, section: str, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        numbers = value if isinstance(value, tuple) else (value,)
        key = f"{section}.{name}".lstrip(".")
        require(numbers and min(numbers) > 0, f"The setting {key!r} must be above 0, not {value}.")


def require_fractions(settings: object, section: str, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        require(0 <= value <= 1, f"The setting '{section}.{name}' must be 0 to 1, not {value}.")


def require_sound_numbers(values: Mapping[str, Any]) -> None:
    """No setting takes a negative, infinite or NaN number."""
    for key, value in flatten(values).items():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, int | float) and not 0 <= item < math.inf:
                raise ShiftdetError(f"The setting {key!r} must be 0 or more, not {item}.")


def sections_of(settings: Any) -> Iterator[Any]:
    """A settings dataclass, and each one inside it."""
    if dataclasses.is_dataclass(settings):
        yield settings
        settings = vars(settings)
    for value in settings.values() if isinstance(settings, Mapping) else ():
        yield from sections_of(value)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def merge(base: Mapping[str, Any], changes: Mapping[str, Any], section: str = "") -> dict[str, Any]:
    """`base` with `changes` laid over it, section by section. Keys may be dotted."""
    if CLASS_NAMES.search(section):
        return {**base, **{str(name): _as_names(value) for name, value in changes.items()}}
    merged = dict(base)
    for dotted, value in changes.items():
        key, _, rest = str(dotted).partition(".")
        path = f"{section}.{key}"
        if rest:
            value = {rest: value}
        if isinstance(value, Mapping):
            inner = merged.get(key)
            value = merge(inner if isinstance(inner, Mapping) else {}, value, path)
        merged[key] = _as_names(value) if CLASS_NAMES.search(path) else value
    return merged


def _as_names(value: Any) -> Any:
    """In Python, a class that is named by a number may be given as that number."""
    if isinstance(value, list | tuple):
        return [_as_names(item) for item in value]
    return str(value) if isinstance(value, Real) else value


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """["a.b=1"] as {"a.b": 1}. Values are YAML. No assignment may undo an earlier one."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        name = name.strip()
        require(equals and name, f"Write a setting as KEY=VALUE, not {assignment!r}.")
        given = {name: _load_yaml(text, f"The setting {assignment!r}", name)}
        for key, value in flatten(merge({}, given)).items():
            if key == POOLED and isinstance(value, list) and isinstance(values.get(key), list):
                value = values.pop(key) + value
            require(
                values.setdefault(key, value) is value or values[key] == value,
                f"--set {assignment} contradicts an earlier --set. Keep one of the two.",
            )
    if lost := values.keys() - flatten(merge({}, values)).keys():
        raise ShiftdetError(f"One --set gives {min(lost)!r}, and another replaces it. Keep one.")
    return values


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        too_large = path.stat().st_size > MAX_FILE_BYTES
        require(not too_large, f"{path} is over the limit of 1 MB for a file of settings.")
        values = _load_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise ShiftdetError(f"Cannot read {path}: {error.strerror}.") from error
    require(isinstance(values, dict), f"{path} must hold settings as `key: value` lines.")
    return values


def _load_yaml(text: str | bytes, origin: str, key: str = "") -> Any:
    """`key` is the setting of which `text` is the value."""
    try:
        loader = yaml.SafeLoader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _prepare_nodes(root, origin, key)
        return loader.construct_document(root)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ShiftdetError(f"{origin} is not valid YAML: {error}") from error


def _prepare_nodes(root: yaml.Node, origin: str, root_key: str) -> None:
    """Refuse a repeated key, which YAML would silently drop, and runaway aliases.

    Class names keep their spelling.
    """
    pending, count = [(root, root_key)], 0
    while pending:
        node, path = pending.pop()
        count += 1
        require(count + len(pending) <= MAX_VALUES, f"{origin} expands past {MAX_VALUES:,} values.")
        names = CLASS_NAMES.search(path)
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, path) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                name = key.value if isinstance(key, yaml.ScalarNode) else id(key)
                line = key.start_mark.line + 1
                require(name not in seen, f"{origin} sets {name!r} again on line {line}. Keep one.")
                seen.add(name)
                inner = path if names else f"{path.rpartition('.')[2]}.{name}"
                pending += [(key, path), (value, inner)]
        elif names and node.value not in ("", "<<"):
            node.tag = yaml.SafeLoader.DEFAULT_SCALAR_TAG
