"""Checks for single values, shared by settings, options and the interfaces above them.

A check returns the value in its normal form, or raises ValueError to finish "<name> …".
"""

import inspect
import re
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches
from functools import partial
from string import Formatter
from typing import Any

from django.conf import settings

from django_moul.exceptions import InvalidJob

Check = Callable[[Any], Any]

LONGEST = timedelta(days=36500).total_seconds()  # Any duration can then be added to a date.

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Annotations are evaluated lazily here, and may name what only type checkers import.
    signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    signature = inspect.signature

# Celery's names for our options, so that an error can suggest ours.
_IN_CELERY = {
    "autoretry_for": "retry_on",
    "countdown": "delay",
    "eta": "scheduled_at",
    "max_retries": "max_attempts",
    "soft_time_limit": "timeout",
    "time_limit": "timeout",
}


def clean(given: Mapping[str, Any], checks: Mapping[str, Check], kind: str) -> dict[str, Any]:
    """Check each value by its name. None stands for the default, and is left out."""
    cleaned = {}
    for name, value in given.items():
        if name not in checks:
            nearest = hint(_IN_CELERY.get(name, name), checks)
            raise InvalidJob(f"Unknown {kind} {reprlib.repr(name)}.{nearest}", name)
        if value is not None:
            try:
                cleaned[name] = checks[name](value)
            except InvalidJob:
                raise
            except ValueError as error:
                raise InvalidJob(f"{name} {error}, not {reprlib.repr(value)}.", name) from None
    return cleaned


def hint(name: object, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known name, if any is near."""
    folded = {candidate.casefold(): candidate for candidate in known}
    nearest = get_close_matches(str(name)[:255].strip().casefold(), folded, n=1)
    return f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""


def satisfying(test: Callable[[Any], object], description: str) -> Check:
    def check(value: Any) -> Any:
        if not test(value):
            raise ValueError(f"must be {description}")
        return value

    return check


def text(pattern: str, description: str) -> Check:
    """Text that matches a pattern. A subclass, such as a TextChoices member, becomes plain."""
    matches = re.compile(pattern).fullmatch
    check = satisfying(lambda value: isinstance(value, str) and matches(value), description)
    return lambda value: str.__str__(check(value))


def integer(low: int, high: int) -> Check:
    check = satisfying(
        lambda value: isinstance(value, int) and type(value) is not bool and low <= value <= high,
        f"a whole number from {low} to {high}",
    )
    return lambda value: int(check(value))


def several(check: Check) -> Check:
    """A list of values. One string is refused, since it would pass as a list of its letters."""

    def check_each(values: Any) -> tuple[Any, ...]:
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise ValueError("must be a list")
        return tuple(map(check, values))

    return check_each


flag = satisfying(lambda value: isinstance(value, bool), "True or False")
mapping = satisfying(lambda value: isinstance(value, Mapping), "a dict")


def key_format(given: object) -> object:
    """A format string whose value tells jobs apart."""
    with suppress(ValueError):
        if isinstance(given, str) and any(name for _, name, _, _ in list(Formatter().parse(given))):
            return given
    raise ValueError("must name an argument in braces, like '{account}'")


def takes_one_argument(function: Any) -> bool:
    try:
        signature(function, follow_wrapped=False).bind(None)
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True


def is_generator(function: Any) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def duration(value: Any) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if type(seconds) is bool or not isinstance(seconds, int | float) or not 0 <= seconds <= LONGEST:
        raise ValueError("must be seconds or a timedelta, from zero to a hundred years")
    return float(seconds)


def positive_duration(value: Any) -> float:
    seconds = duration(value)
    if not seconds:
        raise ValueError("must be more than zero")
    return seconds


def moment(value: Any) -> datetime:
    """A time in UTC. Without USE_TZ, a naive one is taken as local."""
    if not isinstance(value, datetime) or not 1970 <= value.year < 9000:
        raise ValueError("must be a datetime from 1970 to 8999")
    if settings.USE_TZ and value.utcoffset() is None:
        raise ValueError("must have a time zone or offset")
    return value.astimezone(UTC)
