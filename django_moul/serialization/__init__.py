"""Python values as stored JSON: within limits, and only if they come back as they went in.

A ValueError from this package finishes a sentence whose subject is the value, such as
"Argument 'day' …".
"""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Union, get_args, get_origin

import msgspec

from django_moul.serialization import direct, structure, unions
from django_moul.serialization.direct import loads
from django_moul.serialization.structure import MAX_BYTES, MAX_DEPTH

__all__ = [
    "MAX_BYTES",
    "MAX_DEPTH",
    "PLAIN",
    "Codec",
    "dumps",
    "encode",
    "is_standard",
    "lenient",
    "loads",
]

_STANDARD_MODULES = ("builtins", "collections", "datetime", "decimal", "pathlib", "types", "uuid")

# An escaped NUL, which PostgreSQL's JSON refuses, and not an escaped backslash before "u0000".
_NUL = re.compile(rb"(?<!\\)(?:\\\\)*\\u0000")
_NUL_BYTES = 6  # Shorter JSON need not be searched for one.


def encode(value: object) -> bytes:
    """The value as JSON that every database takes."""
    return _encode(value, structure.survey(value))


def lenient(value: object) -> str:
    """As `encode`, for a result: a date or the like may become text, but NaN may not be lost."""
    data = encode(value)
    _check_numbers(value, data)
    return data.decode()


def dumps(value: object) -> str:
    """JSON for data of our own making, which needs no checks."""
    return direct.encode(value).decode()


def is_standard(annotation: object) -> bool:
    """Whether it names only Python's own types, whose decoding runs none of a project's code."""
    kind = get_origin(annotation) or annotation
    if kind is Literal:
        return all(is_standard(type(value)) for value in get_args(annotation))
    if isinstance(kind, type):
        is_known = kind.__module__.partition(".")[0] in _STANDARD_MODULES or kind in (Any, Union)
    else:
        is_known = kind is Union or kind is None or kind is Ellipsis
    return is_known and all(map(is_standard, get_args(annotation)))


class Codec:
    """Carries the values of one annotation. What JSON cannot rebuild counts as unannotated."""

    def __init__(self, annotation: object = Any) -> None:
        self.annotation = annotation
        self.is_standard = is_standard(annotation)
        decoder = direct.decoder(annotation)
        self._is_direct = decoder is not None
        self.decode: Callable[[Any], Any] = decoder or partial(unions.decode, annotation)

    def encode(self, value: object, rebuild: Callable[[Any], Any] | None = None) -> bytes:
        """The value as JSON, having checked that decoding, and then `rebuild`, gives it back."""
        is_plain = type(value) in structure.SCALARS or structure.survey(value)
        if self._is_direct:
            data = _encode(value, is_plain)
        else:
            data = _encode(value, is_plain, partial(unions.encode, self.annotation))
        try:
            arrived = rebuild(self.decode(data)) if rebuild else self.decode(data)
        except msgspec.ValidationError as error:
            _check_numbers(value, data)
            raise ValueError(f"does not fit its annotation: {error}") from None
        # `==` settles it only for JSON's own types: a QueryDict equals the dict of its lists.
        if not is_plain or value != arrived:
            _check_numbers(value, data)
            structure.compare(value, arrived)
        return data


PLAIN = Codec()


def _encode(value: object, is_plain: bool, write: Callable[[Any], bytes] = direct.encode) -> bytes:
    try:
        data = write(value)
    except TypeError as error:
        raise ValueError(f"cannot be stored: {error}") from None
    except UnicodeEncodeError:
        raise ValueError("holds a lone surrogate; pass valid text, or bytes") from None
    except RecursionError:
        raise ValueError(structure.TOO_DEEP) from None
    if len(data) > MAX_BYTES:
        raise ValueError(structure.TOO_LARGE)
    if len(data) > _NUL_BYTES and b"\\u0000" in data and _NUL.search(data):
        raise ValueError("holds a NUL character; remove it, or pass bytes")
    if not is_plain and b"[" in data:
        written = loads(data)
        if structure.sort_sets(value, written):
            return direct.encode(written)
    return data


def _check_numbers(value: object, data: bytes) -> None:
    """msgspec writes NaN and infinity as null, and the standard library can refuse them."""
    if b"null" in data:
        try:
            json.dumps(value, allow_nan=False, skipkeys=True, default=structure.fields_of)
        except ValueError:
            raise ValueError("holds NaN or infinity; JSON has no such number") from None
