"""Emitting events, for the jobs that wait for them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, Self
from uuid import UUID

from asgiref.sync import sync_to_async

from django_moul import models, serialization, validation
from django_moul.db import database
from django_moul.exceptions import InvalidJob
from django_moul.fields import as_django_time
from django_moul.flows import events
from django_moul.flows.journal import NAME
from django_moul.jobs import after_default, enqueue
from django_moul.jobs.layers import check_scope, current_scope

MAX_NAMES = 100  # In one wait.

EventId = str | int | UUID


class Event(NamedTuple):
    """What `wait_for` returns. `at` is when it was emitted."""

    name: str
    value: Any
    at: datetime

    @classmethod
    def from_json(cls, stored: str) -> Self | None:
        """A wait that timed out stored null."""
        event = serialization.loads(stored)
        if event is None:
            return None
        return cls(
            event["name"], event["value"], as_django_time(datetime.fromisoformat(event["at"]))
        )


def check_names(given: str | Iterable[str]) -> list[str]:
    names = list(
        dict.fromkeys(validation.several(NAME)([given] if isinstance(given, str) else given))
    )
    if not 1 <= len(names) <= MAX_NAMES:
        raise ValueError(f"must be one name, or a list of 1 to {MAX_NAMES}")
    return names


def _id(given: EventId) -> str:
    is_spelt_out = type(given) is int or isinstance(given, UUID)
    return NAME(str(given) if is_spelt_out else given)  # type: ignore[no-any-return]


_CHECKS = {"name": NAME, "id": _id, "scope": check_scope}


def emit(name: str, value: Any = None, id: EventId | None = None) -> bool:
    """Store an event, in the caller's transaction, and wake the jobs that wait for its name.

    Returns False, and stores nothing, if an event with this name and `id` is already kept.
    """
    return emit_in(current_scope(), name, value, id)


async def aemit(name: str, value: Any = None, id: EventId | None = None) -> bool:
    """As `emit`, for async code."""
    return await sync_to_async(emit)(name, value, id)


def emit_in(scope: str, name: str, value: Any = None, id: EventId | None = None) -> bool:
    """As `emit`, in a scope other than the caller's own."""
    given = validation.clean({"name": name or "", "id": id, "scope": scope}, _CHECKS, "option")
    try:
        encoded = serialization.PLAIN.encode(value).decode()
    except ValueError as error:
        raise InvalidJob(f"The value of event {name!r} {error}.", "value") from None
    emission = _Emission(scope, given["name"], encoded, given.get("id"))
    return after_default.write(emission, foresee=emission.would_be_new)


@dataclass
class _Emission:
    scope: str
    name: str
    value: str
    id: str | None

    def __call__(self) -> bool:
        is_new = events.emit(database(), self.scope, self.name, self.value, self.id)
        enqueue.drain_if_eager(self._waiting_jobs())
        return is_new

    def _waiting_jobs(self) -> Iterator[str]:
        """This is lazy, since only eager mode needs the query."""
        topic = events.digest(self.scope, self.name)
        yield from models.Subscription.objects.filter(topic=topic).values_list("job_id", flat=True)

    def would_be_new(self) -> bool:
        if self.id is None:
            return True
        pending = {
            (other.scope, other.name, other.id) for other in after_default.pending(_Emission)
        }
        key = (self.scope, self.name, self.id)
        return key not in pending and not events.is_stored(*key)
