"""Counting a chord's parts, so that its body is sent exactly once, by the last of them.

The count is locked while it changes, and the body is sent in the transaction that closes it.
Returning a part twice counts it once, so `losses.py` can repeat a return that a crash cut short.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from celery import current_task, states
from celery.canvas import maybe_signature
from celery.exceptions import ChordError
from celery.result import GroupResult, allow_join_result
from django.db import Error as DatabaseError
from kombu.utils.encoding import ensure_bytes

from django_moul.celery import store
from django_moul.db import database

logger = logging.getLogger("django_moul")


class Count(msgspec.Struct):
    size: int | None = None  # Celery knows it only as it sends the last part.
    added: int = 0  # By `Task.add_to_chord`.
    returned: int = 0
    is_closed: bool = False  # The body has been sent, or told of a failure.


@contextmanager
def _counting(backend: Any, group: str) -> Iterator[Count]:
    key = f"chord-{group}"
    with database().transaction():
        count = msgspec.json.decode(store.lock(key, b"{}"), type=Count)
        yield count
        store.put(key, msgspec.json.encode(count), backend.expires if count.is_closed else None)


@store.from_any_thread
def begin(backend: Any, group: str, results: Any) -> None:
    with _counting(backend, group) as count:
        if count.is_closed and _is_sender_redelivered():
            return  # It sent this chord before it was lost.
        if count.is_closed:  # The same signature is being sent again.
            count.size = None
            count.added = count.returned = 0
            count.is_closed = False
        if _has_groups(results):  # Only then has the header a shape that its parts do not give.
            shape = backend.encode({"result": backend.app.GroupResult(group, results).as_tuple()})
            store.put(backend.get_key_for_group(group), ensure_bytes(shape), None)


def _is_sender_redelivered() -> bool:
    return bool(current_task and (current_task.request.delivery_info or {}).get("redelivered"))


def _has_groups(results: Any) -> bool:
    # A header that a generator makes must not be used up before its first part is sent.
    is_lazy = type(results) not in (list, tuple)
    return not is_lazy and any(isinstance(result, GroupResult) for result in results)


@store.from_any_thread
def set_size(backend: Any, group: str, size: int) -> None:
    with _counting(backend, group) as count:
        count.size = size


@store.from_any_thread
def add_part(backend: Any, group: str) -> None:
    with _counting(backend, group) as count:
        count.added += 1


@store.from_any_thread
def return_part(backend: Any, request: Any, state: str, result: Any) -> None:
    key = f"chord-{request.group}-{request.id}"
    part = [request.group_index, request.id, state, backend.encode_result(result, state)]
    data = ensure_bytes(backend.encode(part))
    with _counting(backend, request.group) as count:
        if count.is_closed:
            return
        earlier = store.get(key)
        if earlier is None:
            count.returned += 1
        # Someone may have retried a part that failed, and then its new result counts.
        if earlier is None or backend.decode(earlier)[2] != states.SUCCESS:
            store.put(key, data, None, chord=request.group)
    if count.size is not None and count.returned >= count.size + count.added:
        _finish(backend, request.group, maybe_signature(request.chord, app=backend.app))


def _finish(backend: Any, group: str, body: Any) -> None:
    try:
        with _counting(backend, group) as count:
            if not count.is_closed:
                body.delay(_results(backend, group))
                _close(backend, group, count)
    except DatabaseError:
        raise  # That is no failure of the chord's, and the part will be returned again.
    except Exception as error:
        logger.exception("The chord %s failed.", group)
        # Errbacks may be slow or break a transaction, so they run outside ours.
        backend.chord_error_from_stack(body, _as_chord_error(error))
        with _counting(backend, group) as count:
            _close(backend, group, count)


def _results(backend: Any, group: str) -> list[Any]:
    if nested := GroupResult.restore(group, backend=backend, app=backend.app):
        with allow_join_result():
            return list(nested.join(timeout=backend.app.conf.result_chord_join_timeout))
    parts = [backend.decode(data) for data in store.parts(group)]
    parts.sort(key=lambda part: math.inf if part[0] is None else part[0])
    for _, task_id, state, result in parts:
        if state in states.PROPAGATE_STATES:
            cause = backend.exception_to_python(result)
            raise ChordError(f"Dependency {task_id} raised {cause!r}") from cause
    return [result for *_, result in parts]


def _as_chord_error(error: Exception) -> Any:
    if isinstance(error, ChordError):
        return error
    wrapped = ChordError(f"Join error: {error!r}")
    wrapped.__cause__ = error
    return wrapped


def _close(backend: Any, group: str, count: Count) -> None:
    count.is_closed = True
    store.delete_parts(group)
    backend.delete_group(group)
