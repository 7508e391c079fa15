"""One thread that reads for all of a web process's event streams, on one connection.

It runs only while some stream is waiting. A stream that is still sending its last update is not
read for, so a slow browser costs no memory.
"""

import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import NamedTuple

from django.db import Error, connections, reset_queries

from django_moul.core.threads import log_failure
from django_moul.db import Database, dedicated
from django_moul.watch import updates
from django_moul.watch.updates import Reader, Update

POLL_SECONDS = 0.05
PAUSE_AFTER_ERROR_SECONDS = 1


class _Request(NamedTuple):
    reader: Reader
    previous: Update | None
    answer: Future[Update | None]


class Poller:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._requests: list[_Request] = []
        self._is_running = False

    def next_update(self, reader: Reader, previous: Update | None) -> Future[Update | None]:
        """The first update that has news, or None if the job is gone. Cancel it to stop waiting."""
        request = _Request(reader, previous, Future())
        with self._lock:
            self._requests.append(request)
            if not self._is_running:
                threading.Thread(target=self._serve, name="moul-watch", daemon=True).start()
                self._is_running = True
        return request.answer

    def _serve(self) -> None:
        db = None
        while requests := self._waiting():
            try:
                db = db or dedicated()
                reset_queries()
                _answer(db, requests)
            except Exception as error:
                log_failure(error)
                _disconnect()
                db = None
                time.sleep(PAUSE_AFTER_ERROR_SECONDS)
            time.sleep(POLL_SECONDS)
        _disconnect()

    def _waiting(self) -> list[_Request]:
        """The unanswered requests. If there are none, the thread must end."""
        with self._lock:
            self._requests = [request for request in self._requests if not request.answer.done()]
            self._is_running = bool(self._requests)
            return self._requests.copy()


def _answer(db: Database, requests: list[_Request]) -> None:
    found = updates.read(db, {request.reader for request in requests})
    for reader, previous, answer in requests:
        update = found.get(reader)
        if update is None or previous is None or updates.is_news(update, previous):
            with suppress(InvalidStateError):  # Its stream has just closed.
                answer.set_result(update)


def _disconnect() -> None:
    with suppress(Error):
        connections.close_all()
