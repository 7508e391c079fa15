"""A small process that keeps `moul_worker` running for one web process.

Each web process has a launcher, and the one that holds the lock runs the worker. It loads neither
the settings nor the project's code, so a broken project cannot stop it from trying again.

The launcher never stops the worker, which follows the web process itself. It lets go of the lock
when the web process ends, so the next worker starts while the last is finishing its jobs.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from filelock import FileLock, Timeout

from django_moul.engine.processes import Parent, on_stop_signals

POLL_SECONDS = 0.1
FIRST_RESTART_SECONDS = 1
LONGEST_RESTART_SECONDS = 30
# After running for this long, a worker's exit is no longer one of a series of failed starts.
HEALTHY_SECONDS = 60


class Launcher:
    def __init__(self, site: Parent, lock_path: str, arguments: list[str]) -> None:
        self._site = site
        self._lock_path = lock_path
        self._command = [sys.executable, "-P", "-m", "django", "moul_worker", *arguments]
        self._worker: subprocess.Popen[bytes] | None = None
        self._is_stopping = False

    def run(self) -> None:
        self._site.follow(self._stop)
        # A service manager may signal every process. The worker must then not be started again.
        with on_stop_signals(self._stop):
            with ExitStack() as held:
                self._wait_for(lambda: self._try_to_lock(held))
                self._keep_worker_running()
            if self._worker:
                self._worker.wait()

    def _stop(self, now: bool = False) -> None:
        self._is_stopping = True

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        """Return when the condition holds, or when it is time to stop."""
        while not self._is_stopping and not condition():
            time.sleep(POLL_SECONDS)

    def _sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._wait_for(lambda: time.monotonic() >= deadline)

    def _try_to_lock(self, held: ExitStack) -> bool:
        """Whether this launcher may now run the worker."""
        try:
            if not self._lock_path:
                raise OSError("there is no folder to keep it in.")
            os.makedirs(os.path.dirname(self._lock_path), 0o700, exist_ok=True)
            held.enter_context(FileLock(self._lock_path, timeout=0))
        except Timeout:
            return False
        except OSError as error:
            # Several workers only cost memory, whereas with none the jobs would never run.
            _report(f"Each web process runs a worker, because they cannot share a lock: {error}")
        return True

    def _keep_worker_running(self) -> None:
        delay = FIRST_RESTART_SECONDS
        while not self._is_stopping:
            started = time.monotonic()
            ending = self._run_worker()
            if self._is_stopping:
                return
            if time.monotonic() - started > HEALTHY_SECONDS:
                delay = FIRST_RESTART_SECONDS
            _report(f"The worker {ending}. It starts again in {delay} s.")
            self._sleep(delay)
            delay = min(2 * delay, LONGEST_RESTART_SECONDS)

    def _run_worker(self) -> str:
        """Start a worker, wait for it to exit, and say how it ended."""
        try:
            worker = self._worker = self._site.start_follower(self._command)
        except OSError as error:
            return f"could not be started: {error}"
        self._wait_for(lambda: worker.poll() is not None)
        return f"exited with code {worker.returncode}"


def _report(message: str) -> None:
    with suppress(OSError):  # Whatever read the site's output may have gone.
        print(f"django-moul: {message}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    site = Parent.inherit()
    assert site
    Launcher(site, lock_path=sys.argv[1], arguments=sys.argv[2:]).run()
