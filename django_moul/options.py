"""The options of workers and jobs: their names, types, checks and defaults."""

import inspect
import logging
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, Literal, Protocol, TypedDict
from uuid import UUID

from django_moul import serialization, validation
from django_moul.validation import Check

Duration = float | timedelta
Backoff = Callable[[int], Duration]

MAX_META_BYTES = 2**16
MAX_TAGS = 50
MAX_TAG_INPUT = 400  # Characters before composing, which turns up to four into one.

# The lane of the jobs that have no `fair` key. It sorts after every other; see `rules.fairness`.
PLAIN_LANE = "plain"


class HasId(Protocol):
    """A job, a running job or a task's result."""

    @property
    def id(self) -> Any: ...  # Without Django's plugin, type checkers see a model's field here.


class SharedOptions(TypedDict, total=False):
    queue: str | None
    priority: int | None
    max_attempts: int | None
    timeout: Duration | None
    expires: Duration | datetime | None
    tags: Iterable[str] | None


class JobOptions(SharedOptions, total=False):
    delay: Duration | None
    scheduled_at: datetime | None
    id: str | None
    meta: Mapping[str, Any] | None
    after: HasId | str | Iterable[HasId | str] | None
    when: Literal["completed", "finished", "discarded"] | None
    fair: str | int | UUID | None


class WorkerOptions(SharedOptions, total=False):
    backoff: Backoff | None
    retry_on: type[BaseException] | Iterable[type[BaseException]] | None
    keep: Duration | None
    log: str | int | None
    fair: str | None


identifier = validation.text(
    r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,63}",
    "up to 64 of A-Za-z0-9_.:- and start with a letter or digit",
)
queue_name = validation.text(r"\w[\w.:-]{0,99}", "up to 100 letters, digits or _.:- with no spaces")
worker_name = validation.text(r"\w[\w.:/<>-]{0,189}", "up to 190 letters, digits or _.:/-")
_TAG = re.compile(r"\w[\w .:/@+=#-]{0,99}")
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"  # Persian and Sinhala words hold them.
_exception_class = validation.satisfying(
    lambda value: isinstance(value, type) and issubclass(value, BaseException), "exception classes"
)


def tag(given: Any) -> str:
    """A tag in its composed form, so that an accent matches however it was typed."""
    if isinstance(given, str) and len(given) <= MAX_TAG_INPUT:
        composed = unicodedata.normalize("NFC", str.__str__(given))
        # `\w` leaves out combining marks, with which Hindi, Thai and others write their vowels.
        letters = composed[:1] + "".join("a" if _is_mark(each) else each for each in composed[1:])
        if _TAG.fullmatch(letters):
            return composed
    raise ValueError("must be made of up to 100 letters, digits or _.:/@+=#-")


def _is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("M") or character in _JOINERS


def _tags(given: Any) -> tuple[str, ...]:
    tags = tuple(dict.fromkeys(validation.several(tag)(given)))
    if len(tags) > MAX_TAGS:
        raise ValueError(f"must be at most {MAX_TAGS}")
    return tags


def _meta(given: Any) -> dict[str, Any]:
    data = serialization.PLAIN.encode(dict(validation.mapping(given)))
    if len(data) > MAX_META_BYTES:
        raise ValueError("must be at most 64 KiB")
    return dict(serialization.loads(data))  # A copy, which the caller cannot change later.


def _after(given: Any) -> tuple[str, ...]:
    is_single = isinstance(given, str) or hasattr(given, "id")
    ids = validation.several(_job_id)([given] if is_single else given)
    return tuple(dict.fromkeys(ids))


def _job_id(job: Any) -> Any:
    return identifier(getattr(job, "id", job))


def _expires(given: Any) -> float | datetime:
    if isinstance(given, datetime):
        return validation.moment(given)
    return validation.positive_duration(given)


def _retry_on(given: Any) -> Any:
    return validation.several(_exception_class)([given] if isinstance(given, type) else given)


def _log_level(given: Any) -> int:
    if isinstance(given, str):
        given = logging.getLevelNamesMapping().get(given.strip().upper())
    if type(given) is not int or given < 0:
        raise ValueError("must be a logging level, such as 'INFO'")
    return given


def _fair_key(given: Any) -> str:
    if type(given) is bool or not isinstance(given, str | int | UUID):
        raise ValueError("must be text, a whole number or a UUID")
    return str(given)


def _is_backoff(given: Any) -> bool:
    returns_at_once = not (inspect.iscoroutinefunction(given) or validation.is_generator(given))
    return returns_at_once and validation.takes_one_argument(given)


# Each table gives the check for each option. JOB is for `using()`, and WORKER for the decorator.
SHARED: dict[str, Check] = {
    "queue": queue_name,
    "priority": validation.integer(-(2**31), 2**31 - 1),
    "max_attempts": validation.integer(1, 2**31 - 1),
    "timeout": validation.positive_duration,
    "expires": _expires,
    "tags": _tags,
}
JOB: dict[str, Check] = SHARED | {
    "delay": validation.duration,
    "scheduled_at": validation.moment,
    "id": identifier,
    "meta": _meta,
    "after": _after,
    "when": validation.text("completed|finished|discarded", "completed, finished or discarded"),
    "fair": _fair_key,
}
WORKER: dict[str, Check] = SHARED | {
    "backoff": validation.satisfying(_is_backoff, "a function from attempt number to seconds"),
    "retry_on": _retry_on,
    "keep": validation.duration,
    "log": _log_level,
    "fair": validation.key_format,
}
