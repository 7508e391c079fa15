"""Revoking tasks, including those that have yet to be sent, such as the later ones of a chain."""

import json
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

from celery.utils.functional import maybe_list

from django_moul.celery import store

KEEP_SECONDS = timedelta(days=30).total_seconds()


def note(task_ids: list[str], stamps: Mapping[str, Any]) -> None:
    for key in [*map(_id_key, task_ids), *stamp_keys(stamps)]:
        store.put(key, b"revoked", KEEP_SECONDS)


def is_revoked(request: Any) -> bool:
    return any(store.get_many([_id_key(request.id), *stamp_keys(request.stamps)]))


def forget(task_id: str) -> None:
    """Once the task has been dealt with, someone may retry its job."""
    store.delete([_id_key(task_id)])


def stamp_keys(stamps: Mapping[str, Any]) -> Iterator[str]:
    for name, values in stamps.items():
        for value in maybe_list(values) or ():
            yield f"revoked-stamp-{json.dumps([name, value], default=str)}"


def _id_key(task_id: str) -> str:
    return f"revoked-{task_id}"
