"""Walking through a value: to measure it, and to compare it with what JSON makes of it."""

import dataclasses
import reprlib
from collections.abc import Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from itertools import cycle
from typing import Any
from uuid import UUID

import msgspec

from django_moul.serialization import direct

MAX_BYTES = 2**20
MAX_DEPTH = 64

TOO_DEEP = f"is nested more than {MAX_DEPTH} deep"
TOO_LARGE = "is larger than 1 MiB; store it elsewhere and pass a reference"

_SHORT = frozenset({type(None), bool, float})
SCALARS = _SHORT | {int, str}  # Most arguments; they need no survey.
_SIMPLE = SCALARS | {Decimal, UUID}  # `==` is all that these need.
_BITS_IN_A_DIGIT = 4  # Rounded up, so that a number's size is never overestimated.
_READING_METHODS = ("__getitem__", "__missing__", "__contains__", "__getattr__", "get")


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass or its like, by their names in JSON. None for any other value."""
    kind: Any = type(value)
    names = field_names(kind)
    if names is None:
        return None
    if isinstance(value, msgspec.Struct):
        return dict(zip(names, msgspec.structs.astuple(value), strict=True))
    fields = {name: getattr(value, name, None) for name in names}
    return fields | (value.model_extra or {}) if direct.is_pydantic(kind) else fields


@lru_cache(maxsize=1024)  # Every part of every argument is asked about, several times.
def field_names(kind: Any) -> tuple[str, ...] | None:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    if issubclass(kind, msgspec.Struct):
        return tuple(kind.__struct_encode_fields__)
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(field.name for field in kind.__attrs_attrs__)
    return tuple(kind.model_fields) if direct.is_pydantic(kind) else None


def tag_of(kind: Any) -> str:
    """The key that marks a value as this member of a union; see `unions.py`."""
    return f"${getattr(kind, '__name__', kind)}"


def survey(value: Any) -> bool:
    """Refuse a value that is too large or too deep, and say if it has only JSON's own types.

    This comes before encoding because a value can hold one list many times over: a few bytes of
    memory may then be gigabytes of JSON. `size` never exceeds the length of that JSON.
    """
    is_plain = True
    size = 0
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        has_containers = False
        for item in level:
            kind = type(item)
            if kind is str:
                size += len(item)
            elif kind is int:
                size += item.bit_length() // _BITS_IN_A_DIGIT
            elif kind not in _SHORT:
                is_plain = is_plain and kind in (list, dict, tuple)
                parts = item if kind is list else _parts(item)
                if parts is None:
                    size += len(item) if isinstance(item, str | bytes | bytearray) else 0
                    continue
                size += len(parts) + 1
                if size > MAX_BYTES:
                    break
                has_containers = True
                below += parts
        if size > MAX_BYTES:
            raise ValueError(TOO_LARGE)
        if not has_containers:
            return is_plain
        level = below
    raise ValueError(TOO_DEEP)


def _parts(value: Any) -> Any:
    if isinstance(value, dict):
        return [*value, *dict.values(value)]
    if isinstance(value, list | tuple | set | frozenset):
        return value
    fields = fields_of(value)
    return None if fields is None else fields.values()


def compare(sent: Any, arrived: Any) -> None:
    """Raise for the first part that changed, other than by a conversion that the docs list."""
    if type(sent) in _SIMPLE and type(sent) is type(arrived) and sent == arrived:
        return
    if type(sent) is not type(arrived) and _reads_differently(sent):
        raise ValueError(
            f"holds a value of type {type(sent).__name__}, which would arrive as a plain "
            f"{type(arrived).__name__} that reads differently; convert it first"
        )
    fields = fields_of(sent) if type(sent) is type(arrived) else None
    if fields is not None:
        compare(fields, fields_of(arrived))
        _compare_private(sent, arrived)
    elif _are_sequences(sent, arrived) and len(sent) == len(arrived):
        for pair in zip(sent, arrived, strict=True):
            compare(*pair)
    elif isinstance(sent, Mapping) and isinstance(arrived, dict) and sent.keys() == arrived.keys():
        for key in sent:
            compare(sent[key], arrived[key])
    elif isinstance(sent, datetime) and isinstance(arrived, datetime):
        compare(sent.isoformat(), arrived.isoformat())  # `==` is false in a repeated hour.
    elif sent != arrived:
        if repr(sent) == repr(arrived):  # Pydantic's SecretStr hides its text, also in JSON.
            kind = type(sent).__name__
            raise ValueError(f"holds a value of type {kind} that would arrive changed; convert it")
        raise ValueError(
            f"holds {reprlib.repr(sent)}, which would arrive as {reprlib.repr(arrived)}; "
            "annotate the type that you pass, or pass the type that you annotate"
        )


def _compare_private(sent: Any, arrived: Any) -> None:
    """JSON leaves out a pydantic model's private attributes, so they arrive as a new model's."""
    fresh = getattr(arrived, "__pydantic_private__", None) or {}
    for name, value in (getattr(sent, "__pydantic_private__", None) or {}).items():
        if name not in fresh or fresh[name] != value:
            raise ValueError(
                f"holds a {type(sent).__name__} whose private attribute {name} would be lost; "
                "make it a field"
            )


def _are_sequences(*values: object) -> bool:
    return all(isinstance(value, list | tuple) for value in values)


def _reads_differently(value: object) -> bool:
    """True of a QueryDict, a defaultdict or a named tuple, but not of an OrderedDict."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return True
    if isinstance(value, dict) and list(value) != list(dict.keys(value)):
        return True  # It was reordered, and msgspec writes keys in the order of their insertion.
    return any(
        getattr(type(value), method, None) is not getattr(base, method, None)
        for base in (dict, list, tuple, set, frozenset)
        if isinstance(value, base)
        for method in _READING_METHODS
    )


def sort_sets(value: Any, written: Any) -> bool:
    """Sort each list in `written` that stands for a set in `value`, and say if there was one.

    A set's order differs between processes, and equal arguments must give equal JSON.
    """
    found = False
    for part, written_part in _pairs(value, written):
        if isinstance(written_part, list | dict):
            found |= sort_sets(part, written_part)
    if isinstance(value, set | frozenset) and isinstance(written, list):
        written.sort(key=direct.encode)
        return True
    return found


def _pairs(value: Any, written: Any) -> Iterator[tuple[Any, Any]]:
    fields = fields_of(value)
    if fields is not None and isinstance(written, dict):
        yield from ((part, written.get(name)) for name, part in fields.items())
    elif isinstance(value, dict) and isinstance(written, dict):
        yield from zip(dict.values(value), written.values(), strict=False)
    elif isinstance(value, list | tuple | set | frozenset) and isinstance(written, list):
        yield from zip(value, written, strict=False)


def dropped_fields(sent: Any, decoded: Any) -> Iterator[tuple[str, list[str]]]:
    """The keys in the JSON value `sent` that decoding ignored, each with the keys that it kept."""
    if isinstance(sent, list) and isinstance(decoded, list | tuple | set | frozenset):
        # A set has lost its order and its repeats, but any member can stand for its class.
        for pair in zip(sent, cycle(decoded)):
            yield from dropped_fields(*pair)
    elif isinstance(sent, dict) and isinstance(decoded, dict) and len(sent) == len(decoded):
        # Keys may have become numbers or the like, so pair them by position if not by name.
        parts = (
            [decoded[key] for key in sent] if sent.keys() == decoded.keys() else decoded.values()
        )
        for pair in zip(sent.values(), parts, strict=True):
            yield from dropped_fields(*pair)
    elif hasattr(decoded, "__pydantic_root_model__") and decoded.__pydantic_root_model__:
        yield from dropped_fields(sent, decoded.root)
    elif isinstance(sent, dict) and (isinstance(decoded, dict) or fields_of(decoded) is not None):
        kept = decoded if isinstance(decoded, dict) else _fields_by_any_name(decoded)
        for key, part in sent.items():
            if key in kept:
                yield from dropped_fields(part, kept[key])
            elif key == tag_of(type(decoded)):
                yield from dropped_fields(part, decoded)
            else:
                yield key, [str(name) for name in kept]


def _fields_by_any_name(record: Any) -> dict[str, Any]:
    fields = fields_of(record) or {}
    if isinstance(record, msgspec.Struct) and record.__struct_config__.tag_field:
        fields[record.__struct_config__.tag_field] = None
    if direct.is_pydantic(type(record)):
        for name, field in type(record).model_fields.items():
            for alias in getattr(field.validation_alias, "choices", [field.validation_alias]):
                if isinstance(alias, str):
                    fields[alias] = fields[name]
                elif alias:  # A path into a nested object, whose other keys we cannot judge.
                    fields[alias.path[0]] = None
    return fields
