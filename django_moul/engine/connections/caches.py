"""Lending cache backends to jobs.

Django makes a backend, and with it a connection, for each context that uses a cache, and every job
has a context of its own. Not every backend is safe to share between threads, so a job borrows one
that no other job has, and gives it back when it ends.
"""

import time
from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

from django_moul import patches
from django_moul.engine.connections.sessions import IDLE_SECONDS
from django_moul.flows.running_job import RunningJob
from django_moul.jobs.context import CURRENT

# What a job might change on a backend, to keep one tenant's keys apart from another's.
_OPTIONS = ("key_prefix", "version", "key_func", "default_timeout")


class _Loan(NamedTuple):
    alias: str
    backend: Any
    options: dict[str, object]


class CacheLender:
    """Threads share these collections without a lock, using only operations that are atomic."""

    def __init__(self) -> None:
        self._spare: defaultdict[str, list[tuple[Any, float]]] = defaultdict(list)
        self._loans: dict[RunningJob, list[_Loan]] = {}
        self._create = patches.cache_creation(self._lend)

    def take_back(self, job: RunningJob) -> None:
        for alias, backend, options in self._loans.pop(job, ()):
            vars(backend).update(options)
            self._spare[alias].append((backend, time.monotonic()))

    def _lend(self, alias: str) -> Any:
        job = CURRENT.get(None)
        if job is None or job.has_ended:
            return self._create(alias)
        backend = self._take_spare(alias) or self._create(alias)
        options = {name: vars(backend)[name] for name in _OPTIONS if name in vars(backend)}
        self._loans.setdefault(job, []).append(_Loan(alias, backend, options))
        return backend

    def _take_spare(self, alias: str) -> Any:
        try:
            backend, idle_since = self._spare[alias].pop()
        except IndexError:
            return None
        if time.monotonic() > idle_since + IDLE_SECONDS:
            # As after a request. A backend that cannot tell a dead connection then opens another.
            with suppress(Exception):
                backend.close()
        return backend
