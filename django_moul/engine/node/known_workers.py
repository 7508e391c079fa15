"""The workers that a node can run. It may import more as it meets their jobs."""

import logging
import os
import time
from typing import Any

from django_moul.core import nodes
from django_moul.jobs import registry
from django_moul.jobs.worker import Worker
from django_moul.timing import timing

logger = logging.getLogger("django_moul")


class NotLookedFor(Exception):
    """Finding this worker may import a module, which must not happen with locks held."""


class KnownWorkers(dict[str, Worker[..., Any] | None]):
    """By name. None stands for a worker that was looked for lately, and cannot be run."""

    def __init__(self, node: str) -> None:
        super().__init__()
        self._node = node
        self._published: int | None = None
        self._signatures: dict[str, int] = {}  # Checksums, of the workers that can be run.
        self._unreadable: set[str] = set()
        self._missing: set[str] = set()
        self._forget_at = 0.0

    def __missing__(self, name: str) -> Worker[..., Any]:
        if name not in self._signatures:
            self._missing.add(name)
            raise NotLookedFor(name)
        self[name] = registry.workers[name]
        return registry.workers[name]

    def look_for_missing(self) -> None:
        while self._missing:
            name = self._missing.pop()
            worker = registry.find(name)
            if worker:
                self._read_signature(name, worker)
            self[name] = worker if name in self._signatures else None
            self._forget_at = time.monotonic() + timing().renew_every

    def refresh(self) -> None:
        """An import may have failed for a passing reason, so it is tried again in a while."""
        if time.monotonic() > self._forget_at:
            self.clear()
        if self._published != len(registry.workers):
            # Another node that lacks a worker keeps its jobs only while some node lists it.
            declared = dict(registry.workers)
            for name, worker in declared.items():
                self._read_signature(name, worker)
            nodes.introduce(self._node, os.getpid(), self._signatures)
            self._published = len(declared)

    def _read_signature(self, name: str, worker: Worker[..., Any]) -> None:
        """If this raised, the node would claim nothing. So such a worker counts as absent."""
        try:
            worker.effective_options()  # The settings may not fit a worker that is imported late.
            self._signatures[name] = worker.arguments.checksum
        except Exception:
            if name not in self._unreadable:
                self._unreadable.add(name)
                logger.exception(
                    "The parameters or options of %s cannot be read, so it cannot run.", name
                )
