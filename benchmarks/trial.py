"""What the processes of one measurement share: its description and its clock readings.

Both are found through the environment, so that they reach a worker however it starts processes.
"""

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
JOB_SECONDS = 0.2  # How long a job keeps its slot in a cluster.
SERVER_CPU = "server µs"  # The metric for the database server's CPU time, for each job.
WRITING_BODIES = ("insert", "update", "call")
DJANGO_BODIES = (*WRITING_BODIES, "read", "template")
DJANGO_PEERS = ("moul", "moul_tasks", "moul_celery", "django_tasks_db", "django_absurd", "potatoq")


@dataclass(frozen=True, kw_only=True)
class Trial:
    peer: str  # A module in benchmarks/peers.
    variant: str  # See Entrant in plan.py.
    url: str  # The site's database.
    server_pid: int | None  # None for SQLite.
    redis_url: str
    directory: str
    python: str
    measure: str  # A function in measures.py.
    jobs: int
    handler: str = "sync"
    body: str = "empty"  # What the job does; see handlers.py and moul_flows.py.
    rule: str = ""  # "limited", "rated", "fair" or "batched", each by the job's key.
    keys: int | None = None  # None gives each job a key of its own.
    padding: int = 0  # Characters added to each job's arguments.
    queues: int = 1
    priorities: int = 1
    concurrency: int | None = None  # None leaves each queue at its own default.
    processes: int = 1
    history: int = 0  # Finished jobs in the table, and as many future ones.
    worker_settings: str = "benchmarks.settings"

    @property
    def tuned(self) -> bool:
        return self.variant == "tuned"

    @property
    def on_sqlite(self) -> bool:
        return self.url.startswith("sqlite")

    @property
    def uses_django(self) -> bool:
        return self.peer in DJANGO_PEERS or self.body in DJANGO_BODIES or self.measure == "site"

    def path(self, name: str) -> Path:
        return Path(self.directory, name)


@cache
def current() -> Trial:
    return Trial(**json.loads(os.environ[ENV_VAR]))


@cache
def stamps(name: str) -> "memoryview[float]":
    """A reading, mostly of time.monotonic(), for each job, in memory that every process shares."""
    with current().path(name).open("a+b") as file:
        file.truncate(8 * (current().jobs + 1))
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


def load_peer() -> ModuleType:
    if current().uses_django:
        import django

        os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.settings"
        django.setup()
    return import_module(f"benchmarks.peers.{current().peer}")
