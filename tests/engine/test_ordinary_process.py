"""A node is an ordinary Python process, and needs little of its operating system."""

import atexit
import logging
import multiprocessing
import os
import signal
import textwrap
import threading
from logging.handlers import QueueHandler, QueueListener
from queue import Queue

import pytest
from django.db import connection

from django_moul import worker
from django_moul.models import DeadNode, Job
from tests.app.models import Counter
from tests.app.workers import aecho, ahold, echo, fail, hold
from tests.engine.support import exceptions
from tests.events import happened, reaches, record, until
from tests.internals import fifo, folders, notify
from tests.processes import is_alive, without_posix


class ToEvents(logging.Handler):
    def emit(self, entry):
        record("logged", message=entry.getMessage())


class ToDatabase(logging.Handler):
    def emit(self, entry):
        Counter.objects.get_or_create(name=entry.getMessage()[-50:])
        if "Stopping" in entry.getMessage():
            raise RuntimeError("a broken log handler")


if os.environ.get("BUSY_SITE"):
    listener = QueueListener(Queue(), ToEvents())
    listener.start()
    atexit.register(listener.stop)
    atexit.register(record, "exit hook")
    logging.getLogger().addHandler(QueueHandler(listener.queue))
    logging.getLogger().addHandler(ToDatabase(logging.INFO))


@worker(max_attempts=1)
async def afail():
    raise ValueError("boom")


@worker
def look_at_the_process():
    logging.getLogger("shop").warning("from a handler")
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    return multiprocessing.get_start_method(allow_none=True), "DJANGO_MOUL_NODE" in os.environ


@worker
def leave_a_thread():
    threading.Thread(target=threading.Event().wait, daemon=False).start()


def test_a_node_keeps_the_projects_threads_log_handlers_and_exit_hooks(site):
    failing, looking, last = afail.enqueue(), look_at_the_process.enqueue(), ahold.enqueue()
    imports = {"IMPORTS": [__name__, "tests.engine.receivers"]}
    process = site.worker("--concurrency", 1, MOUL=imports, env={"BUSY_SITE": "1"})
    (running,) = until(lambda: happened("holding"))
    process.terminate()
    until(lambda: happened("node_stopping"))
    record("go")
    assert process.wait(30) == 0

    assert exceptions(reaches(failing, "discarded", 0)) == ["ValueError"]
    assert Counter.objects.filter(name__endswith="failed on attempt 1 of 1").exists()
    assert looking.get_result(0) == [None, False]
    assert reaches(last, "completed", 0).attempt == 1
    assert happened("logged", message="from a handler", pid=running.pid)
    (released,), (stopped,) = happened("released"), happened("node_stopped")
    (hook,) = happened("exit hook", pid=running.pid)
    assert released.at < stopped.at < hook.at
    assert "a broken log handler" in process.output
    assert not DeadNode.objects.exists()


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_a_thread_that_never_ends_does_not_outlast_a_stop(site):
    process = site.worker(MOUL={"SHUTDOWN_GRACE": 0})
    reaches(leave_a_thread.enqueue(), "completed")
    (node,) = process.nodes
    assert process.stop() == 0
    assert not is_alive(node)
    assert not DeadNode.objects.exists()


def use_the_site():
    from django.contrib.auth.models import User
    from django.test import Client

    from django_moul.testing import drain

    assert not hasattr(os, "fork")
    echo.enqueue("drained")
    assert drain() == 1
    client = Client(HTTP_HOST="localhost")
    client.force_login(User.objects.create_superuser("staff"))
    for page in "overview", "job":
        assert client.get(f"/admin/django_moul/{page}/").status_code == 200


def test_the_life_cycle_needs_no_posix(site, tmp_path):
    env = without_posix(tmp_path)
    assert site.call(use_the_site, env=env).wait(60) == 0
    process = site.worker(env=env)
    assert [job.get_result(30) for job in (echo.enqueue(1), aecho.enqueue(2))] == [1, 2]
    assert not fifo._nodes(notify.folder(connection))
    reaches(echo.using(delay=0.1).enqueue(), "completed")
    dead = reaches(fail.using(max_attempts=2).enqueue(), "discarded")
    dead.retry()
    until(lambda: len(happened("failing")) == 4)

    cancelled, crashed = hold.enqueue(), hold.enqueue()
    (running,) = until(lambda: happened("holding", job=crashed.id))
    cancelled.cancel()
    reaches(cancelled, "discarded")
    os.kill(running.pid, signal.SIGKILL)
    until(lambda: happened("holding", job=crashed.id, attempt=2))
    record("go")
    reaches(crashed, "completed")

    nodes = process.nodes
    process.kill()
    until(lambda: not any(map(is_alive, nodes)))


def test_a_worker_with_no_usable_folder_polls(site):
    with open(notify.folder(connection), "w"):  # Permissions would not stop root.
        pass
    try:
        process = site.worker()
        for _ in range(2):
            reaches(echo.enqueue(), "completed")
        assert process.stop() == 0
        assert "Traceback" not in process.output
    finally:
        os.unlink(notify.folder(connection))


def test_the_dead_node_of_a_site_in_another_schema_is_left_to_that_site(site):
    folder = folders.create(connection)
    fifo.FifoListener.create(folder, "theirs").close()
    assert "died" not in site.burst().output
    assert fifo.dead_nodes(folder) == ["theirs"]


def test_a_script_passes_its_settings_and_path_to_nodes_and_is_not_run_again(site, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "scripted.py").write_text(
        "from django.conf import settings\n"
        "from django_moul import worker\n"
        "greet = worker(name='greet')(lambda: settings.GREETING)\n"
    )
    (tmp_path / "script.py").write_text(
        textwrap.dedent(f"""
            import os, sys
            del os.environ["DJANGO_SETTINGS_MODULE"]
            sys.path[:0] = [{os.getcwd()!r}, {str(tmp_path / "lib")!r}]
            import django
            from django.conf import settings
            from django.core.management import call_command
            settings.configure(
                DATABASES={{"default": {site.database!r}}},
                INSTALLED_APPS=["django_moul"],
                MOUL={{"IMPORTS": ["scripted"]}},
                GREETING="hello",
            )
            django.setup()
            import scripted
            scripted.greet.enqueue()
            call_command("moul_worker", burst=True)
        """)
    )
    assert site.python(tmp_path / "script.py").wait(60) == 0
    assert list(Job.objects.values_list("state", "result")) == [("completed", "hello")]


@pytest.mark.slow
def test_a_burst_whose_nodes_cannot_start_fails(site, tmp_path):
    (tmp_path / "broken.py").write_text("import os\nassert 'DJANGO_MOUL_NODE' not in os.environ\n")
    options = ["--pythonpath", tmp_path, "--settings", "tests.settings"]
    process = site.worker("--burst", *options, MOUL={"IMPORTS": ["broken"]})
    assert process.wait(60) == 1
    assert "AssertionError" in process.output
    assert "A node exited as it started" in process.output


def test_a_worker_patched_by_gevent_refuses_in_one_line(site):
    script = """from gevent import monkey; monkey.patch_all()
from django.core.management import execute_from_command_line
execute_from_command_line(["manage.py", "moul_worker"])"""
    process = site.python("-c", script)
    assert process.wait(60) == 1
    (line,) = process.output.splitlines()
    assert "gevent" in line
