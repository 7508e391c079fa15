"""Celery's result backend, "moul://"."""

from collections.abc import Iterator
from typing import Any

from celery import exceptions, states
from celery.app.task import Context
from celery.backends.base import KeyValueStoreBackend
from kombu.utils.encoding import ensure_bytes

from django_moul import NoResult
from django_moul.celery import chords, store, transport

POLL_SECONDS = 0.05


class WouldWaitForever(NoResult, exceptions.TimeoutError):
    """It is a timeout too, for the code that calls `get(timeout=…)` only to look."""


class Backend(KeyValueStoreBackend):
    key_t = str
    supports_autoexpire = True
    supports_native_join = True
    supports_result_compression = True

    def get(self, key: str) -> bytes | None:
        return store.get(key)

    def mget(self, keys: list[str]) -> list[bytes | None]:
        return store.get_many(keys)

    def set(self, key: str, value: str | bytes) -> None:
        store.put(key, ensure_bytes(value), self.expires)

    def delete(self, key: str) -> None:
        store.delete([key])

    def as_uri(self, include_password: bool = False) -> str:
        return "moul://"

    # Waiting

    def wait_for(self, task_id: str, interval: float = POLL_SECONDS, **options: Any) -> Any:
        self._refuse_endless_wait([task_id])
        meta = super().wait_for(task_id, interval=min(interval, POLL_SECONDS), **options)
        check_parents = options.get("on_interval")
        if check_parents and meta["status"] in states.PROPAGATE_STATES:
            check_parents()  # This raises the error of an earlier task, which is the cause.
        return meta

    def get_many(
        self, task_ids: Any, interval: float | None = None, **options: Any
    ) -> Iterator[Any]:
        self._refuse_endless_wait(task_ids)
        interval = min(interval or POLL_SECONDS, POLL_SECONDS)
        yield from super().get_many(task_ids, interval=interval, **options)

    def _refuse_endless_wait(self, task_ids: Any) -> None:
        if not transport.is_holding_up_tasks():
            return
        for task_id in task_ids:
            if self.get_state(task_id) not in states.READY_STATES:
                raise WouldWaitForever(
                    f"Waiting for the task {task_id} inside this transaction would keep it from "
                    "running. Commit first; in a test, call drain()."
                )

    # Chords

    def apply_chord(self, header_result_args: Any, body: Any, **kwargs: Any) -> None:
        chords.begin(self, *header_result_args)

    def mark_as_failure(
        self,
        task_id: str,
        exc: Any,
        traceback: Any = None,
        request: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Celery takes a later task of the chain that is already revoked to have been returned."""
        super().mark_as_failure(task_id, exc, traceback, request, *args, **kwargs)
        for link in getattr(request, "chain", None) or ():
            given = link["options"]
            if given.get("chord"):
                part = Context(given, id=given.get("task_id"), group=given.get("group_id"))
                self.on_chord_part_return(part, states.FAILURE, exc)

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        chords.set_size(self, group_id, chord_size)

    def add_to_chord(self, group_id: str, result: Any) -> None:
        chords.add_part(self, group_id)

    def on_chord_part_return(self, request: Any, state: str, result: Any, **kwargs: Any) -> None:
        if request.group and request.id:
            chords.return_part(self, request, state, result)
