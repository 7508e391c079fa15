"""What the processes of one measurement share: its description and its clock readings."""

import json
import mmap
import os
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

ENV_VAR = "BENCHMARK_TRIAL"
WARM_UP = 0  # This job shows that the worker is ready. Those that count are numbered from 1.


@dataclass(frozen=True, kw_only=True)
class Trial:
    peer: str
    tuned: bool
    db: str
    url: str
    directory: str
    measure: str
    handler: str
    jobs: int
    crash_wait: float
    body: str = "empty"
    padding: int = 0
    queues: int = 1
    priorities: int = 1
    concurrency: int | None = None
    processes: int = 1
    history: int = 0

    def path(self, name: str) -> Path:
        return Path(self.directory, name)


@cache
def current() -> Trial:
    return Trial(**json.loads(os.environ[ENV_VAR]))


@cache
def stamps(name: str) -> "memoryview[float]":
    """One time.monotonic() reading for each job number, in memory that every process shares."""
    with current().path(name).open("a+b") as file:
        file.truncate(8 * (current().jobs + 1))
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


def uses_django() -> bool:
    trial = current()
    in_django = trial.peer in ("moul", "moul_tasks", "django_tasks_db")
    return in_django or trial.body == "orm" or trial.measure == "site"


def load_peer() -> ModuleType:
    if uses_django():
        import django

        os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.settings"
        django.setup()
    return import_module(f"benchmarks.peers.{current().peer}")
