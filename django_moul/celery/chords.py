"""Counting a chord's parts, so that its body is sent exactly once, by the last of them.

The count is locked while it changes, and the body is sent in the same transaction. A part that runs
twice, as after a crash, counts once.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from celery import states
from celery.canvas import maybe_signature
from celery.exceptions import ChordError
from celery.result import GroupResult, allow_join_result
from django.db import DatabaseError, transaction
from kombu.utils.encoding import ensure_bytes

from django_moul.celery import store
from django_moul.models import alias

logger = logging.getLogger("django_moul")


class Count(msgspec.Struct):
    size: int | None = None  # Celery knows it only as it sends the last part.
    added: int = 0  # By `Task.add_to_chord`.
    returned: int = 0
    is_over: bool = False


@contextmanager
def _counting(backend: Any, group: str) -> Iterator[Count]:
    key = f"chord-{group}"
    with transaction.atomic(alias()):
        count = msgspec.json.decode(store.lock(key, b"{}"), type=Count)
        yield count
        store.put(key, msgspec.json.encode(count), backend.expires if count.is_over else None)


@store.from_any_thread
def set_size(backend: Any, group: str, size: int) -> None:
    with _counting(backend, group) as count:
        if count.is_over:  # The same signature is being sent again.
            count.added = count.returned = 0
            count.is_over = False
        count.size = size


def add_part(backend: Any, group: str) -> None:
    with _counting(backend, group) as count:
        count.added += 1


@store.from_any_thread
def return_part(backend: Any, request: Any, state: str, result: Any) -> None:
    key = f"chord-{request.group}-{request.id}"
    part = [request.group_index, request.id, state, backend.encode_result(result, state)]
    data = ensure_bytes(backend.encode(part))
    with _counting(backend, request.group) as count:
        if count.is_over:
            return
        earlier = store.get(key)
        if earlier is None:
            count.returned += 1
        # Someone may have retried a part that failed, and then its new result counts.
        if earlier is None or backend.decode(earlier)[2] != states.SUCCESS:
            store.put(key, data, None, chord=request.group)
        count.is_over = count.size is not None and count.returned >= count.size + count.added
        if count.is_over:
            _finish(backend, request)


def _finish(backend: Any, request: Any) -> None:
    body = maybe_signature(request.chord, app=backend.app)
    try:
        body.delay(_results(backend, request.group))
    except DatabaseError:
        raise  # Nothing more can be written in this transaction.
    except Exception as error:
        logger.exception("The chord %s failed.", request.group)
        if not isinstance(error, ChordError):
            cause, error = error, ChordError(f"Join error: {error!r}")
            error.__cause__ = cause
        backend.chord_error_from_stack(body, error)


def _results(backend: Any, group: str) -> list[Any]:
    parts = [backend.decode(data) for data in store.take_parts(group)]
    if nested := GroupResult.restore(group, backend=backend, app=backend.app):
        nested.delete()
        with allow_join_result():
            return list(nested.join(timeout=backend.app.conf.result_chord_join_timeout))
    parts.sort(key=lambda part: math.inf if part[0] is None else part[0])
    for _, task_id, state, result in parts:
        if state in states.PROPAGATE_STATES:
            cause = backend.exception_to_python(result)
            raise ChordError(f"Dependency {task_id} raised {cause!r}") from cause
    return [result for *_, result in parts]
