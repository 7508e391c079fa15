"""msgspec's encoder and decoders, taught the types that it lacks."""

from collections.abc import Callable, Iterable
from datetime import date
from pathlib import PurePath
from types import GenericAlias
from typing import Any, get_args, get_origin

import msgspec
from django.db.models import Model, QuerySet
from django.utils.functional import Promise

_decoders: dict[int, tuple[object, Callable[[Any], Any] | None]] = {}


def is_pydantic(kind: type) -> bool:
    """Told by its methods, so that pydantic need not be installed."""
    return hasattr(kind, "model_validate_json") and hasattr(kind, "model_dump_json")


def decoder(annotation: Any) -> Callable[[Any], Any] | None:
    """None unless msgspec can rebuild every part of this annotation."""
    # By identity, since some annotations cannot be hashed, and `A | B` equals `B | A`. The
    # annotation is kept with its decoder, so that its id cannot pass to another object.
    if id(annotation) not in _decoders:
        _decoders[id(annotation)] = (annotation, _build_decoder(annotation))
    return _decoders[id(annotation)][1]


def _build_decoder(annotation: Any) -> Callable[[Any], Any] | None:
    if get_origin(annotation) is Iterable:
        annotation = GenericAlias(list, get_args(annotation))
    try:
        # A decoder accepts any class and fails on its first value. A schema fails at once.
        msgspec.json.schema(annotation, schema_hook=_describe)
        return msgspec.json.Decoder(annotation, dec_hook=_revive).decode
    except Exception:
        return None


def _describe(kind: type) -> dict[str, Any]:
    if kind is object or issubclass(kind, (PurePath, date)) or is_pydantic(kind):
        return {"description": kind.__name__}
    raise TypeError(kind)


def _simplify(value: Any) -> object:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, date):  # A subclass, such as freezegun's.
        return value.isoformat()
    if is_pydantic(type(value)):
        return msgspec.Raw(value.model_dump_json(by_alias=False, round_trip=True))
    if isinstance(value, Model | QuerySet):
        raise TypeError(
            "a model instance or queryset; pass primary keys. Only a worker's parameter that is "
            "annotated with a model, or a list of one, takes instances, and the model must be "
            "imported at run time"
        )
    if isinstance(value, Promise):
        raise TypeError("a lazy string; pass str() of it")
    raise TypeError(f"a value of type {type(value).__name__}; pass plain data")


def _revive(kind: Any, value: Any) -> object:
    if issubclass(kind, date):
        return kind.fromisoformat(value)
    if is_pydantic(kind):
        # We store fields by name, and a REST client may send them by alias.
        return kind.model_validate_json(encode(value), by_name=True)
    return value if kind is object else kind(value)


encode = msgspec.json.Encoder(enc_hook=_simplify).encode
loads = msgspec.json.Decoder().decode
