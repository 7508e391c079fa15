"""A step's exception as data, from which a later run can raise it again.

It is rebuilt without `__init__`, whose parameters need not be its `args`. An exception may hold
others, or itself as Django's ValidationError does, so all are put in a list and refer to each other
by their index in it.
"""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

from django.utils.functional import Promise

from django_moul import exceptions
from django_moul.core.failures import storable
from django_moul.flows import values
from django_moul.masking import Masker
from django_moul.serialization import PLAIN

LONGEST_TEXT = 2**12  # Of what stands for an argument that JSON cannot hold.

_REFERENCE = "$exception"
# These steer the attempt, and say nothing of how the step went. `Discard` does say that.
_CONTROL = (
    exceptions.Retry,
    exceptions.Snooze,
    exceptions.ClaimLost,
    exceptions.JobCancelled,
    exceptions.JobInterrupted,
)


def leaves(error: BaseException) -> list[BaseException]:
    """The exception, or all that its group holds at any depth."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in leaves(member)]
    return [error]


def is_failure(error: BaseException) -> bool:
    return all(
        isinstance(each, Exception) and not isinstance(each, _CONTROL) for each in leaves(error)
    )


def asks_for_later(error: BaseException) -> bool:
    return any(isinstance(each, exceptions.Retry | exceptions.Snooze) for each in leaves(error))


def reasons_for(request: BaseException) -> list[BaseException]:
    """The exception that a Retry or a Snooze answers, and those that it wraps, nearest first.

    One that was being handled further out is not among them. To take the first card's failure for
    the reason why a receipt is retried would charge both cards.
    """
    nearest = request.__cause__ or request.__context__
    found = [] if nearest is None else [nearest]
    for each in found:
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for wrapped in (*members, each.__cause__):
            if wrapped is not None and not any(wrapped is known for known in found):
                found.append(wrapped)
    return found


def encode(error: BaseException) -> tuple[str, str]:
    """The JSON and its types."""
    errors = [error]
    records = [_record(each, errors) for each in errors]  # The list grows as others are found.
    try:
        return values.encode(PLAIN, records)
    except ValueError:  # Its parts fit one by one, but not together.
        return values.encode(PLAIN, [records[0] | {"args": [_text(error)], "attributes": {}}])


def decode(data: str, types: str | None) -> Exception:
    """Raises if the class is gone, or cannot be made."""
    records = values.decode(PLAIN, data, types)
    made: dict[int, Exception] = {}

    def make(index: int) -> Exception:
        if index not in made:
            record = records[index]
            kind = _find_class(record["class"])
            needed = unpack(record["args"]) if issubclass(kind, BaseExceptionGroup) else ()
            error = made[index] = _allocator(kind)(kind, *needed)
            error.args = tuple(unpack(record["args"]))
            for name, value in record["attributes"].items():
                with suppress(AttributeError):  # It is read-only.
                    object.__setattr__(error, name, unpack(value))
        return made[index]

    def unpack(value: Any) -> Any:
        if type(value) is dict and _REFERENCE in value:
            return make(value[_REFERENCE])
        if type(value) is dict:
            return {key: unpack(part) for key, part in value.items()}
        return [*map(unpack, value)] if type(value) is list else value

    return make(0)


def _record(error: BaseException, errors: list[BaseException]) -> dict[str, Any]:
    def pack(value: Any) -> Any:
        if isinstance(value, BaseException):
            if not any(value is known for known in errors):
                errors.append(value)
            return {_REFERENCE: [id(known) for known in errors].index(id(value))}
        if type(value) is dict:
            return {key: pack(part) for key, part in value.items()}
        if type(value) in (list, tuple):
            return [*map(pack, value)]
        return str(value) if isinstance(value, Promise) else value

    def those_that_fit(named: dict[Any, Any]) -> dict[Any, Any]:
        fitting = {}
        for name, value in named.items():
            with suppress(ValueError, RecursionError):
                values.encode(PLAIN, packed := pack(value))
                fitting[name] = packed
        return fitting

    args = those_that_fit(dict(enumerate(error.args)))
    return {
        "class": _path(type(error)),
        "args": [args[at] if at in args else _text(arg) for at, arg in enumerate(error.args)],
        "attributes": those_that_fit(_attributes(error)),
    }


def _attributes(error: BaseException) -> dict[str, Any]:
    """Some, such as an OSError's `errno`, are in slots, where None means that it is not set."""
    slots = inspect.getmembers(type(error), inspect.ismemberdescriptor)
    held = {name: getattr(error, name, None) for name, _ in slots if not name.startswith("__")}
    return {name: value for name, value in held.items() if value is not None} | vars(error)


def _text(value: object) -> str:
    return storable(str(value), LONGEST_TEXT, Masker())


def _path(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _find_class(path: str) -> type[Exception]:
    with suppress(ImportError, AttributeError, ValueError):
        kind = resolve_name(path)
        if isinstance(kind, type) and issubclass(kind, Exception):
            return kind
    # No module names a class that a function made, as botocore's clients do.
    found = {kind for kind in _subclasses(Exception) if _path(kind) == path}
    if len(found) != 1:
        raise ValueError(f"{'several classes are' if found else 'no class is'} named {path}")
    return found.pop()


def _subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _allocator(kind: Any) -> Any:
    """The `__new__` of the nearest base that is not written in Python, which needs no arguments."""
    while not inspect.isbuiltin(kind.__new__):
        kind = kind.__base__
    return kind.__new__
