"""Model instances as arguments.

A job stores primary keys. Decoding gives a `Reference` for each, and makes no query, because
arguments are also decoded to make keys and to check requests, where no tenant is in force. Only
an attempt loads the rows, from inside its middleware.
"""

from collections import abc, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec
from django.core.exceptions import ValidationError
from django.db import router
from django.db.models import Field, Model, QuerySet

from django_moul import serialization
from django_moul.exceptions import Discard

_LISTS = (list, abc.Sequence, abc.Collection, abc.Iterable)
_LARGEST_INTEGER = 2**63 - 1


@dataclass(frozen=True, repr=False)
class Reference:
    """A row that has not been loaded. In a key format, it reads as its primary key."""

    model: type[Model]
    pk: Any

    def __repr__(self) -> str:
        return repr(self.pk)

    def __format__(self, spec: str) -> str:
        return format(self.pk, spec)

    def __str__(self) -> str:
        return str(self.pk)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name != self.model._meta.pk.attname:
            raise AttributeError(f"only a row's primary key is stored, and not its {name!r}")
        return self.pk


# Storing


@dataclass(frozen=True)
class ModelCodec:
    """Carries a model's instances, as `Codec` does other values. It also takes primary keys."""

    model: type[Model]
    is_list: bool
    is_optional: bool
    is_standard = False  # Decoding may run the code of a project's own field.

    def encode(self, value: object) -> bytes:
        if isinstance(value, QuerySet):
            raise ValueError("is a queryset; pass instances, or walk it with current_job().each()")
        return serialization.encode(self._convert(value, self._stored_key))

    def decode(self, data: Any) -> Any:
        try:
            return self._convert(serialization.loads(data), self.reference)
        except ValueError as error:
            raise msgspec.ValidationError(f"it {error}") from None

    def is_bare_key(self, value: object) -> bool:
        """Whether the caller has passed a primary key in place of an instance."""
        parts = value if isinstance(value, list | tuple) else [value]
        return not all(isinstance(part, Model | Reference | NoneType) for part in parts)

    def reference(self, value: object) -> Reference:
        if isinstance(value, Reference):
            return value
        key = self._key_of(value) if isinstance(value, Model) else parse_key(self.model, value)
        return Reference(self.model, key)

    def _convert(self, value: object, convert: abc.Callable[[object], object]) -> object:
        if value is None and self.is_optional:
            return None
        if not self.is_list:
            return convert(value)
        if not isinstance(value, list | tuple):
            raise ValueError(f"must be a list of {self.model.__name__} instances or their keys")
        return [convert(part) for part in value]

    def _stored_key(self, value: object) -> object:
        return key_as_json(self.model, self.reference(value).pk)

    def _key_of(self, row: Model) -> object:
        meta = self.model._meta
        if not issubclass(row.__class__, meta.concrete_model or self.model):
            raise ValueError(f"holds an instance of {row._meta.label}, not of {meta.label}")
        if row._state.adding or row.pk is None:
            raise ValueError(f"holds an instance of {meta.label} that is not saved")
        # A router answers alike for a row that was read from a replica.
        its_own = router.db_for_write(self.model, instance=row)
        usual = router.db_for_write(self.model)
        if its_own != usual:
            raise ValueError(
                f"holds a row of the database {its_own!r}, but would be loaded from {usual!r}; "
                "pass its key and alias as plain values"
            )
        # The `pk` of a child model's instance may be another column than the annotated model's.
        parts = [getattr(row, field.attname) for field in meta.pk_fields]
        return parse_key(self.model, parts if len(parts) > 1 else parts[0])


def codec_for(annotation: Any) -> ModelCodec | None:
    """None unless the annotation is a model or a list of one, either of which may be optional."""
    annotation = _bare(annotation)
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else ()
    is_optional = len(members) == 2 and NoneType in members
    if is_optional:
        (annotation,) = [_bare(member) for member in members if member is not NoneType]
    is_list = get_origin(annotation) in _LISTS and len(get_args(annotation)) == 1
    model = _bare(get_args(annotation)[0]) if is_list else annotation
    if not isinstance(model, type(Model)) or model is Model or model._meta.abstract:
        return None
    return ModelCodec(model, is_list, is_optional)


def _bare(annotation: Any) -> Any:
    """Without an `Annotated` or a `type` alias around it."""
    if get_origin(annotation) is Annotated:
        return _bare(get_args(annotation)[0])
    return _bare(annotation.__value__) if hasattr(annotation, "__value__") else annotation


def key_as_json(model: type[Model], key: Any) -> Any:
    """A primary key as a number or text, or as a list of these if it is composite."""
    fields = model._meta.pk_fields
    if len(fields) > 1:
        return list(map(_part_as_json, fields, key))
    return _part_as_json(fields[0], key)


def _part_as_json(field: "Field[Any, Any]", part: object) -> object:
    if type(part) in (int, str):
        return part
    row: Any = SimpleNamespace(**{field.attname: part})
    return field.value_to_string(row)


def parse_key(model: type[Model], given: Any) -> Any:
    """A primary key as the model's instances have it, so that 17 and "17" are one key."""
    fields = model._meta.pk_fields
    try:
        if len(fields) == 1:
            return _parse_part(fields[0], given)
        if isinstance(given, list | tuple) and len(given) == len(fields):
            return tuple(map(_parse_part, fields, given))
    except (ValidationError, TypeError, ValueError):
        pass
    raise ValueError(f"holds {given!r:.100}, which is no {model._meta.label} or key of one")


def _parse_part(field: "Field[Any, Any]", given: object) -> object:
    part = field.to_python(given)
    # Django would make 1 of 1.5 or of True, and text of any object.
    is_changed = isinstance(given, bool) or (part != given and not isinstance(given, int | str))
    if part is None or is_changed or (isinstance(part, int) and abs(part) > _LARGEST_INTEGER):
        raise ValueError(given)
    return part


# Loading


class Rows:
    """The rows that some jobs' decoded arguments refer to, loaded with one query for each model."""

    def __init__(self, calls: Iterable[Mapping[str, Any]], names: Iterable[str]) -> None:
        self._names = list(names)
        wanted = defaultdict(set)
        for named in calls:
            for name in self._names:
                value = named.get(name)
                for reference in filter(None, value if isinstance(value, list) else [value]):
                    wanted[reference.model].add(reference.pk)
        self._found = {
            model: model._default_manager.db_manager(router.db_for_write(model)).in_bulk(keys)
            for model, keys in wanted.items()
        }

    def put_into(self, named: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments with rows in place of references. Raises `Discard` if one is missing."""
        return {
            name: self._loaded(name, value) if name in self._names else value
            for name, value in named.items()
        }

    def _loaded(self, name: str, value: Reference | list[Reference] | None) -> Any:
        if value is None:
            return None
        if isinstance(value, list):
            return [self._loaded(name, part) for part in value]
        if value.pk not in self._found[value.model]:
            label = value.model._meta.label
            raise Discard(f"The {label} with the key {value} does not exist (argument {name!r}).")
        return self._found[value.model][value.pk]
