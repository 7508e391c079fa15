"""Running one trial: new processes on a new database, so that none inherits another's state."""

import json
import os
import shutil
import signal
import subprocess
import sys
from argparse import Namespace
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import slow
from benchmarks.plan import CASES, ROWS, Row
from benchmarks.trial import ENV_VAR, Trial
from tests.servers import MariaDB, Postgres, Redis, Server, fresh_database

ROOT = Path(__file__).resolve().parent.parent
TRIAL_SECONDS = 40  # A trial that takes longer has failed.
FEWEST_JOBS = 5


class Runner(ExitStack):
    """Starts each server when a trial first needs it, and stops them all on exit."""

    def __init__(self, options: Namespace) -> None:
        super().__init__()
        self.options = options
        self.servers: dict[str, Server] = {}

    def measure(self, row: Row) -> dict[str, float]:
        with ExitStack() as stack:
            directory = stack.enter_context(TemporaryDirectory(prefix="benchmark-"))
            if row.db.startswith("sqlite"):
                url = f"sqlite:///{directory}/site.sqlite3"
            else:
                url = stack.enter_context(fresh_database(self._server(row.db).url))
            trial = self._describe(row, url, directory)
            return _run(trial, self._environment(row, trial))

    def _describe(self, row: Row, url: str, directory: str) -> Trial:
        entrant = ROWS[row]
        fields = CASES[row.case].trial_fields(entrant)
        for size in ("jobs", "history"):
            if fields.get(size, 0) > FEWEST_JOBS:
                fields[size] = max(FEWEST_JOBS, round(fields[size] * self.options.scale))
        return Trial(
            peer=entrant.peer,
            variant=entrant.variant,
            url=url,
            server_pid=self.servers[row.db].process.pid if row.db in self.servers else None,
            redis_url=self._server("redis").url if entrant.peer == "celery" else "",
            directory=directory,
            python=self.options.honker_python if entrant.peer == "honker" else sys.executable,
            **fields,
        )

    def _environment(self, row: Row, trial: Trial) -> dict[str, str]:
        folders = [self._baseline, ROOT] if trial.variant == "baseline" else [ROOT]
        # These would point a peer at a cloud service, another broker or a collector of traces.
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("DBOS_", "OTEL_", "CELERY_", "POTATOQ_"))
        }
        env[ENV_VAR] = json.dumps(asdict(trial))
        env["PYTHONPATH"] = os.pathsep.join(map(str, folders))
        env["TMPDIR"] = trial.directory  # A killed worker cannot tidy up after itself.
        if row.db.endswith("-slow"):
            env["LD_PRELOAD"] = self._slow_library
        return env

    def _server(self, name: str) -> Server:
        if name not in self.servers:
            if name == "postgres-slow":
                server = slow.SlowPostgres(self._slow_library)
            else:
                server = {"postgres": Postgres, "mariadb": MariaDB, "redis": Redis}[name]()
            self.servers[name] = self.enter_context(server)
        return self.servers[name]

    def _new_folder(self) -> Path:
        return Path(self.enter_context(TemporaryDirectory(prefix="benchmark-")))

    @cached_property
    def _slow_library(self) -> str:
        return slow.build_library(self._new_folder())

    @cached_property
    def _baseline(self) -> Path:
        """The other checkout's package on its own, so that it is measured by our benchmarks."""
        folder = self._new_folder()
        shutil.copytree(self.options.baseline / "django_moul", folder / "django_moul")
        return folder


def _run(trial: Trial, env: dict[str, str]) -> dict[str, float]:
    with trial.path("log").open("w") as log:
        process = subprocess.Popen(
            [trial.python, "-m", "benchmarks.measures"],
            cwd=trial.directory,  # In a checkout, its own package would hide the baseline's.
            env=env,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(TRIAL_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if not trial.path("result.json").exists():
        output = trial.path("log").read_text(errors="replace")[-3000:]
        if process.returncode == -signal.SIGKILL:
            output += f"\nKilled; a trial may take {TRIAL_SECONDS} s."
        raise ChildProcessError(output)
    return json.loads(trial.path("result.json").read_text())
