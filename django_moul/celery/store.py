"""Values by key, in the jobs' database: results, the state of chords, and what is revoked."""

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from datetime import timedelta
from functools import wraps
from typing import ParamSpec, TypeVar

from django.db import connections

from django_moul.core import transitions
from django_moul.db import chunks, database
from django_moul.fields import as_django_time
from django_moul.jobs.layers import is_on_event_loop
from django_moul.models import CeleryValue

P = ParamSpec("P")
T = TypeVar("T")

MAX_KEY = 190


def from_any_thread(function: Callable[P, T]) -> Callable[P, T]:
    """Async code calls Celery as it is, and blocks. Django allows no query on an event loop."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        def call_and_disconnect() -> T:
            try:
                return function(*args, **kwargs)
            finally:
                connections.close_all()

        if not is_on_event_loop():
            return function(*args, **kwargs)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(copy_context().run, call_and_disconnect).result()

    return call


def fit(key: str) -> str:
    """A task's id may be any text, of any length."""
    is_plain = len(key) <= MAX_KEY and key.isascii() and key.isprintable() and key == key.strip()
    return key if is_plain else hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def get(key: str) -> bytes | None:
    return get_many([key])[0]


@from_any_thread
def get_many(keys: list[str]) -> list[bytes | None]:
    db = database()
    ids = [fit(key) for key in keys]
    sql = "SELECT id, data FROM moul_celery_value WHERE id @in_list"
    found = {key: bytes(data) for some in chunks(ids) for key, data in db.rows(sql, some)}
    return [found.get(key) for key in ids]


@from_any_thread
def put(key: str, data: bytes, seconds: float | None, chord: str | None = None) -> None:
    """With no `seconds`, it stays until it is deleted."""
    ends = as_django_time(transitions.now() + timedelta(seconds=seconds)) if seconds else None
    row = CeleryValue(id=fit(key), data=data, expires_at=ends, chord=chord and fit(chord))
    _upsert(row, "data", "expires_at")


def _upsert(row: CeleryValue, *fields: str) -> None:
    names_the_key = database().connection.features.supports_update_conflicts_with_target
    CeleryValue.objects.bulk_create(
        [row],
        update_conflicts=True,
        update_fields=fields,
        unique_fields=["id"] if names_the_key else None,
    )


@from_any_thread
def delete(keys: Iterable[str]) -> None:
    database().delete("moul_celery_value", [fit(key) for key in keys])


def lock(key: str, default: bytes) -> bytes:
    """Read a value, creating it if need be, and keep others from it until the transaction ends."""
    _upsert(CeleryValue(id=fit(key), data=default), "expires_at")
    return bytes(CeleryValue.objects.select_for_update().get(pk=fit(key)).data)


def parts(chord: str) -> list[bytes]:
    """The values that were put for this chord."""
    found = CeleryValue.objects.filter(chord=fit(chord)).values_list("data", flat=True)
    return [bytes(data) for data in found]


def delete_parts(chord: str) -> None:
    # Delete by id, or MySQL might scan for the parts and lock those of other chords on its way.
    ids = CeleryValue.objects.filter(chord=fit(chord)).values_list("id", flat=True)
    for some in chunks(ids):
        delete(some)
