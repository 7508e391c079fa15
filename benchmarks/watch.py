"""Time a chunk from `stream()` to a page's own script in Chromium, under uvicorn.

Run `python -m benchmarks.watch [--others 0 1000]`; DATABASE_URL names a server to use.
"""

import argparse
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil

from benchmarks.site import empty_database

# isort: split
from django.template import Context, Template
from playwright.sync_api import Page, sync_playwright

from benchmarks.watch_jobs import tell_the_time
from django_moul import enqueue_many
from django_moul.models import Job, Node
from django_moul.watch.views import STREAM_SECONDS
from tests.events import until
from tests.watch.support import free_port

CHUNKS = 150
PAGE = """{% load moul %}{% job_progress job %}<script>
const delays = [];
addEventListener("moul:chunk", (event) => delays.push(Date.now() - 1000 * event.detail));
</script>"""
SETTINGS = {"ALLOWED_HOSTS": ["127.0.0.1"], "MOUL": {"IMPORTS": ["benchmarks.watch_jobs"]}}


@contextmanager
def running(env: dict[str, str], *command: str) -> Iterator[psutil.Process]:
    env = env | {"DJANGO_SETTINGS_MODULE": "tests.settings", "TEST_SETTINGS": json.dumps(SETTINGS)}
    process = subprocess.Popen([sys.executable, "-m", *command], env=env, stdout=subprocess.DEVNULL)
    try:
        yield psutil.Process(process.pid)
    finally:
        process.terminate()
        process.wait()
        until(lambda: not Node.objects.exists())  # Its worker needs the database in order to stop.


def open_streams(stack: ExitStack, port: int, count: int) -> None:
    """Each follows a job of its own, which is not due."""
    enqueue_many(tell_the_time.using(queue="idle", delay=3600).prepare(0) for _ in range(count))
    connections = []
    for job in Job.objects.filter(queue="idle")[:count]:
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        request = f"GET {job.watch_url()} HTTP/1.1\r\nHost: 127.0.0.1\r\nAccept: text/event-stream"
        connection.sendall(f"{request}\r\n\r\n".encode())
        connections.append(connection)
    for connection in connections:
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")


def delays(page: Page, port: int) -> list[float]:
    job = tell_the_time.using(delay=1.5).enqueue(CHUNKS)  # The page is open by then.
    page.goto(f"http://127.0.0.1:{port}/")
    page.set_content(Template(PAGE).render(Context({"job": job})))
    page.wait_for_selector("[data-phase=completed]")
    found = page.evaluate("delays")
    assert len(found) == CHUNKS
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.watch", description=__doc__)
    parser.add_argument("--others", type=int, nargs="+", default=[0, 1000], help="open streams")
    options = parser.parse_args()
    os.environ["DJANGO_ALLOW_ASYNC_UNSAFE"] = "1"  # Playwright runs a loop on this thread.
    port = free_port()
    with (
        empty_database() as env,
        running(env, "uvicorn", "testproject.asgi:application", "--port", str(port)) as server,
        sync_playwright() as playwright,
    ):
        until(Node.objects.exists)  # The site starts its own worker.
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        print("| Other open streams | Median, ms | 95th percentile, ms | Web process, cores |")
        print("|---|---|---|---|")
        for count in options.others:
            with ExitStack() as streams:
                began = time.monotonic()
                open_streams(streams, port, count)
                server.cpu_percent()  # The next call measures from here.
                found = delays(page, port)
                cores = server.cpu_percent() / 100
                is_in_time = time.monotonic() - began < STREAM_SECONDS
                assert is_in_time, "The other streams ended before the measurement did."
            median, worst = statistics.median(found), statistics.quantiles(found, n=20)[-1]
            print(f"| {count:,} | {median:.0f} | {worst:.0f} | {cores:.2f} |")


if __name__ == "__main__":
    main()
