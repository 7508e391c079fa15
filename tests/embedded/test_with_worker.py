"""`with_worker` under real web servers."""

import os
import signal
import socket
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path
from subprocess import TimeoutExpired

import httpx
import psutil
import pytest

from tests.app.workers import echo
from tests.embedded.jobs import wait_for_permission
from tests.events import happened, reaches, record, until
from tests.processes import is_alive, without_posix

PROGRAMS = Path(sys.executable).parent
ENTRY_POINT = """
from django.core.{kind} import get_{kind}_application
from django_moul import with_worker
application = with_worker(get_{kind}_application(), {options})
"""


class Web:
    """A site in a folder of its own, which only the web server's sys.path knows of."""

    def __init__(self, site):
        self.site = site
        self.folder = site.folder / "code"
        self.folder.mkdir()
        self.write_entry_points("concurrency=3")
        self.write_worker("first")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def write_entry_points(self, options):
        for kind in ("wsgi", "asgi"):
            source = ENTRY_POINT.format(kind=kind, options=options)
            (self.folder / f"web_{kind}.py").write_text(source)

    def write_worker(self, version):
        source = f"from tests.events import record\nrecord('imported', version={version!r})\n"
        (self.folder / "web_code.py").write_text(source)

    def start(self, *arguments, **settings):
        return self.run(sys.executable, "-u", *arguments, **settings)

    def run(self, *command, grace=25, **settings):
        moul = {"IMPORTS": ["tests.embedded.jobs", "web_code"], "SHUTDOWN_GRACE": grace}
        defaults = {"MOUL": moul, "WSGI_APPLICATION": "web_wsgi.application"}
        return self.site.run(*command, **defaults | settings)

    def script(self, source, **settings):
        return self.start(
            "-c", f"import sys; sys.path.append('{self.folder}')\n{source}", **settings
        )

    def runserver(self):
        return self.start("-m", "django", "runserver", self.port, "--pythonpath", self.folder)

    def uvicorn(self):
        where = ("--port", self.port, "--app-dir", self.folder)
        return self.start("-m", "uvicorn", "web_asgi:application", *where)

    def gunicorn(self, *options, under=(), grace=25):
        where = (f"--bind=127.0.0.1:{self.port}", f"--pythonpath={self.folder}")
        command = (PROGRAMS / "gunicorn", "web_wsgi", "--no-control-socket")
        return self.run(*under, *command, *where, *options, grace=grace)

    def uwsgi(self, *options):
        where = (f"--http-socket=127.0.0.1:{self.port}", f"--pythonpath={self.folder}")
        python = (f"--virtualenv={sys.prefix}", "--module=web_wsgi")
        # Built for conda's Python, uWSGI does not know where that keeps its libraries.
        env = {"LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}
        return self.run(PROGRAMS / "uwsgi", "--die-on-term", *python, *where, *options, env=env)

    def answers(self):
        with suppress(httpx.TransportError):
            url = f"http://127.0.0.1:{self.port}/admin/login/"
            return httpx.get(url, trust_env=False).status_code == 200
        return False

    def processes(self):
        """Every process that this test started, orphans included."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_ours = process.environ().get("TEST_EVENTS") == os.environ["TEST_EVENTS"]
                if is_ours and process.pid != os.getpid():
                    found.append(process)
        return found

    def launchers(self):
        return [process for process in self.processes() if is_launcher(process)]

    def workers(self):
        found = []
        for launcher in self.launchers():
            with suppress(psutil.NoSuchProcess):
                found += launcher.children()
        return found

    def worker_after(self, old):
        """Wait for a worker to succeed this one, and check that only one does."""
        [new] = until(lambda: [w for w in self.workers() if w != old and is_alive(w)])
        return new

    def busy_worker(self, **options):
        """Wait for the worker to be in the middle of a job."""
        job = wait_for_permission.using(**options).enqueue()
        until(lambda: happened("started", job=job.id), 60)
        [worker] = self.workers()
        return worker, job


def is_launcher(process):
    with suppress(psutil.Error):
        return "django_moul.embedded.launcher" in process.cmdline()
    return False


def finishes_undisturbed(job):
    record("permitted")
    reaches(job, "completed")
    return len(happened("started", job=job.id)) == 1


def until_stopping(server):
    until(lambda: "Stopping: jobs have" in server.output)


@pytest.fixture
def web(site, monkeypatch):
    monkeypatch.delenv("PYTEST_VERSION")  # These servers are to behave as in production.
    web = Web(site)
    yield web
    for process in web.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_under_uvicorn_it_runs_jobs_and_the_server_waits_for_them(web):
    server = web.uvicorn()
    _, job = web.busy_worker()
    assert "3 slots" in server.output
    until(web.answers)
    os.killpg(server.pid, signal.SIGINT)  # Ctrl-C.
    until_stopping(server)
    assert server.poll() is None
    assert finishes_undisturbed(job)
    server.wait(30)
    assert not web.launchers()


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_under_runserver_it_follows_a_reload(web):
    server = web.runserver()
    old, job = web.busy_worker()

    def edit_is_noticed():
        web.write_worker("the second")
        time.sleep(0.1)  # Between edits. The reloader misses any that precede its first look.
        return "reloading" in server.output

    until(edit_is_noticed)
    until(lambda: len(web.launchers()) == 2)
    until(web.answers)  # The site is back while the old worker still finishes its job.
    assert finishes_undisturbed(job)
    new = web.worker_after(old)
    until(lambda: happened("imported", version="the second", pid=new.pid))
    os.killpg(server.pid, signal.SIGINT)
    until(lambda: not web.processes())


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_a_preloading_gunicorn_keeps_its_worker_through_max_requests_and_hup(web):
    server = web.gunicorn("--preload", "--workers=2", "--max-requests=1")
    worker, job = web.busy_worker()
    until(lambda: web.answers() and server.output.count("Booting worker") >= 4)
    server.send_signal(signal.SIGHUP)
    until(lambda: "Hang up" in server.output and web.answers())
    assert web.workers() == [worker]
    assert "Stopping: jobs have" not in server.output
    server.terminate()
    until_stopping(server)
    assert finishes_undisturbed(job)
    assert server.wait(30) == 0
    until(lambda: not web.processes())


@pytest.mark.slow
def test_another_web_process_takes_over_after_sigkill_and_after_hup(web):
    server = web.gunicorn("--workers=2")
    first, job = web.busy_worker()
    first.parent().parent().kill()
    until_stopping(server)
    second = web.worker_after(first)
    until(web.answers)
    assert finishes_undisturbed(job)
    until(lambda: web.workers() == [second])

    server.send_signal(signal.SIGHUP)
    web.worker_after(second)
    reaches(wait_for_permission.enqueue(), "completed")
    os.killpg(server.pid, signal.SIGKILL)
    until(lambda: not web.processes())


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_a_recycled_web_process_does_not_keep_the_site_waiting_for_a_job(web):
    server = web.gunicorn("--max-requests=1")
    old, job = web.busy_worker()
    until(lambda: web.answers() and server.output.count("Booting worker") >= 2)
    assert finishes_undisturbed(job)
    web.worker_after(old)


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_a_signal_to_every_process_as_from_systemd_still_lets_jobs_finish(web):
    server = web.uvicorn()
    worker, job = web.busy_worker()
    for process in (worker.parent(), worker, server):
        process.terminate()
    server.wait(30)
    until_stopping(server)
    with pytest.raises(psutil.TimeoutExpired):
        worker.wait(2)
    assert finishes_undisturbed(job)
    until(lambda: not web.processes())


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_a_worker_that_cannot_start_is_retried_ever_more_slowly_while_the_site_serves(web):
    web.write_entry_points("concurrency=0")
    server = web.uvicorn()
    until(lambda: "It starts again in 2 s" in server.output)
    assert "It starts again in 1 s" in server.output
    assert "concurrency" in server.output
    assert web.answers()


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_it_works_without_fcntl_and_replaces_a_killed_worker(web):
    (web.folder / "sitecustomize.py").write_text("import sys; sys.modules['fcntl'] = None")
    server = web.script("import sitecustomize, time, web_wsgi; time.sleep(100)")
    record("permitted")
    reaches(wait_for_permission.enqueue(), "completed")
    [worker] = web.workers()
    worker.kill()
    web.worker_after(worker)
    reaches(wait_for_permission.enqueue(), "completed")
    server.kill()
    until(lambda: not web.processes())


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_a_worker_whose_launcher_was_killed_works_on_and_stops_with_the_site(web):
    server = web.script("import time, web_wsgi; time.sleep(100)")
    worker, job = web.busy_worker()
    worker.parent().kill()
    assert finishes_undisturbed(job)
    reaches(wait_for_permission.enqueue(), "completed")
    server.kill()
    until(lambda: not web.processes(), 10)
    assert "Stopping: jobs have" in server.output


@pytest.mark.slow
@pytest.mark.on("sqlite")
@pytest.mark.parametrize("options", [["--master"], ["--master", "--lazy-apps"], []], ids=str)
def test_under_uwsgi_it_runs_jobs_and_stops_with_the_server(web, options):
    server = web.uwsgi("--processes=2", *options)
    worker, job = web.busy_worker()
    until(web.answers)
    if "--master" in options:
        server.send_signal(signal.SIGHUP)  # uWSGI loads the site again.
        web.worker_after(worker)
        until(web.answers)
    os.killpg(server.pid, signal.SIGTERM)
    until_stopping(server)
    assert finishes_undisturbed(job)
    until(lambda: not web.processes())


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_under_uv_run_a_preloading_gunicorn_waits_for_the_worker(web):
    uv_run = (PROGRAMS / "uv", "run", "--no-project", "--offline", f"--python={sys.executable}")
    server = web.gunicorn("--preload", under=uv_run)
    worker, job = web.busy_worker()
    until(web.answers)
    server.terminate()
    until_stopping(server)
    with pytest.raises(TimeoutExpired):
        server.wait(2)
    assert finishes_undisturbed(job)
    assert server.wait(30) == 0
    assert not is_alive(worker)


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_the_next_worker_starts_while_a_job_that_cannot_be_repeated_outlasts_the_grace_time(web):
    web.write_entry_points("concurrency=1")
    server = web.gunicorn(grace=0)
    _, job = web.busy_worker(max_attempts=1)
    server.send_signal(signal.SIGHUP)
    until_stopping(server)
    reaches(echo.enqueue(), "completed")
    assert finishes_undisturbed(job)


@pytest.mark.slow
def test_without_posix_one_worker_runs_and_a_stop_lets_its_jobs_finish(web):
    source = f"import os, time; os.chdir('{web.folder}'); import web_wsgi; time.sleep(100)"
    servers = [web.script(source, env=without_posix(web.folder)) for _ in range(2)]
    until(lambda: len(web.launchers()) == 2)
    _, job = web.busy_worker()
    for server in servers:
        server.send_signal(signal.SIGINT)
    until(lambda: any("Stopping: jobs have" in server.output for server in servers))
    assert finishes_undisturbed(job)
    until(lambda: not web.processes())
    assert not (web.folder / "None").exists()


@pytest.mark.on("sqlite")
def test_a_test_run_starts_no_worker(web):
    process = web.script(
        "import os, psutil, runpy\n"
        "os.environ['PYTEST_VERSION'] = '9'\n"
        "runpy.run_module('web_wsgi')\n"
        "del os.environ['PYTEST_VERSION']\n"
        "from django.test.utils import setup_test_environment\n"
        "setup_test_environment()\n"
        "runpy.run_module('web_wsgi')\n"
        "assert not psutil.Process().children()"
    )
    assert process.wait(30) == 0, process.output
