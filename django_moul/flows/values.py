"""Values in the journal, which every run must read as the first did.

A value is stored as JSON, beside its *types*. Those rebuild the dates, decimals and UUIDs that no
annotation names, and show when a changed annotation would read the JSON as something else.

The types of a single value are the name of its class. Those of a container are a list of three:
what kind it is, its keys' types or its fields' names, and the types of its parts.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from types import FunctionType, NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints
from uuid import UUID
from weakref import WeakKeyDictionary

import msgspec

from django_moul import serialization
from django_moul.jobs.arguments import result_codec
from django_moul.serialization import Codec, structure

AS_JSON = '"json"'  # Stands for the types of a value that is just what its JSON says.
# These annotations read JSON just as it is, or not at all. A float's would also take an integer.
_READ_AS_JSON = (Any, NoneType, str, int, bool)

# A datetime is also a date, so it comes first.
_REBUILT = {kind.__name__: kind for kind in (datetime, date, time, timedelta, Decimal, UUID)}

_codecs = WeakKeyDictionary[FunctionType, Codec]()


def codec_of(function: Callable[..., Any]) -> Codec:
    """What carries a function's value. Reading the annotation takes longer than storing a step."""
    if type(function) is not FunctionType:
        return result_codec(function)
    codec = _codecs.get(function)
    if codec is None:
        codec = _codecs[function] = result_codec(function)
    return codec


def encode(codec: Codec, value: object) -> tuple[str, str]:
    """The JSON and its types. A ValueError finishes a sentence whose subject is the value."""
    if structure.survey(value) and codec.annotation in _READ_AS_JSON:
        return codec.encode(value).decode(), AS_JSON
    rebuild = partial(_rebuild, _types(value))
    data = codec.encode(value, rebuild)
    types = _types(rebuild(codec.decode(data)))
    is_plain = types == _types(serialization.loads(data))
    return data.decode(), AS_JSON if is_plain else serialization.dumps(types)


def decode(codec: Codec, data: str, types: str | None) -> Any:
    """Raises unless the value comes back as it was stored. Version 0.2.0 stored no types."""
    value = codec.decode(data)
    if types is None or (types == AS_JSON and codec.annotation in _READ_AS_JSON):
        return value
    stored = _types(serialization.loads(data)) if types == AS_JSON else serialization.loads(types)
    value = _rebuild(stored, value)
    _compare(stored, _types(value))
    return value


def _types(value: Any) -> Any:
    if type(value) in structure.SCALARS:
        return type(value).__name__
    fields = structure.fields_of(value)
    if fields is None and isinstance(value, tuple) and hasattr(value, "_fields"):
        fields = dict(zip(value._fields, value, strict=True))
    if fields is not None:
        return ["record", list(fields), [*map(_types, fields.values())]]
    if isinstance(value, dict):
        return ["dict", [*map(_types, value)], [*map(_types, value.values())]]
    if isinstance(value, set | frozenset):
        return ["set", [], sorted(map(_types, value), key=repr)]
    if isinstance(value, list | tuple):
        return [type(value).__name__, [], [*map(_types, value)]]
    named = (name for name, kind in (_REBUILT | {"Enum": Enum}).items() if isinstance(value, kind))
    return next(named, type(value).__name__)


def _rebuild(types: Any, value: Any) -> Any:
    """Turn back the text that was a date or the like, wherever the annotation has not."""
    if isinstance(types, str):
        is_lost = type(value) is str and types in _REBUILT
        return msgspec.convert(value, _REBUILT[types]) if is_lost else value
    kind, keys, parts = types
    if kind == "record" and dataclasses.is_dataclass(value):
        for name, part in zip(keys, parts, strict=True):
            if hasattr(value, name):
                object.__setattr__(value, name, _rebuild(part, getattr(value, name)))
    elif kind == "dict" and type(value) is dict and len(value) == len(parts):
        rebuilt = map(_rebuild, parts, value.values())
        return dict(zip(map(_rebuild, keys, value), rebuilt, strict=True))
    elif type(value) in (list, tuple) and len(value) == len(parts):
        return type(value)(map(_rebuild, parts, value))
    return value


def _compare(stored: Any, read: Any) -> None:
    """A record may have gained fields, and its class may have another name."""
    if stored == read:
        return
    if isinstance(stored, str) or isinstance(read, str) or stored[0] != read[0]:
        was, now = (types if isinstance(types, str) else types[0] for types in (stored, read))
        raise ValueError(f"what was stored as {was} would be read as {now}")
    kind, keys, parts = stored
    if kind == "record":
        fields = dict(zip(read[1], read[2], strict=True))
        if lost := [name for name in keys if name not in fields]:
            raise ValueError(f"its field {lost[0]} would be lost")
        pairs = zip(parts, map(fields.get, keys), strict=True)
    elif len(parts) != len(read[2]):
        raise ValueError(f"a part of a {kind} would be lost")
    else:
        pairs = zip(keys + parts, read[1] + read[2], strict=True)
    for pair in pairs:
        _compare(*pair)


# A child's result is stored by a node, which cannot build it and so cannot know its types. The wait
# keeps an outline of the child's annotation instead, such as "[0].price: Decimal".


def outline(codec: Codec) -> list[str]:
    return list(_outline(codec.annotation, "", ()))


def decode_outlined(codec: Codec, data: str, stored: list[str] | None) -> Any:
    """Raises unless the annotation still allows all that it did. None was stored by 0.2.0."""
    if stored == []:
        return decode(codec, data, AS_JSON)
    if lost := set(stored or ()).difference(outline(codec)):
        raise ValueError(f"its annotation no longer has {min(lost).removeprefix(': ')}")
    return codec.decode(data)


def _outline(annotation: Any, path: str, within: tuple[object, ...]) -> Iterator[str]:
    origin, members = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        for member in members[:1] if origin is Annotated else members:
            yield from _outline(member, path, within)
    elif origin:
        yield from _outline(origin, path, within)
        for index, member in enumerate(members):
            yield from _outline(member, f"{path}[{index}]", within)
    elif fields := _annotated_fields(annotation):
        yield f"{path}: record"
        for name, member in fields.items() if annotation not in within else ():
            yield from _outline(member, f"{path}.{name}", (*within, annotation))
    elif isinstance(annotation, type) and annotation is not Any:
        yield f"{path}: {annotation.__name__}"


def _annotated_fields(kind: object) -> dict[str, Any]:
    if isinstance(kind, type) and not serialization.is_standard(kind):
        with suppress(NameError):  # A name is imported only for type checkers.
            hints = get_type_hints(kind)
            return {
                name: hints[name] for name in structure.field_names(kind) or hints if name in hints
            }
    return {}
