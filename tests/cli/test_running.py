import os
import pty
import signal
import sys
import termios
from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from django_moul import enqueue_many, worker
from django_moul.models import Job, Node
from tests.app.workers import echo, fail, hold
from tests.events import happened, reaches, record, until
from tests.processes import without_posix


@worker
def loaded_modules():
    return [name for name in sys.modules if "." not in name or name.startswith("testproject")]


def test_a_burst_prints_each_cause_once_and_never_arguments(site):
    doomed = fail.using(max_attempts=1)
    enqueue_many(doomed.prepare(f"No user {n}") for n in range(25))
    doomed.enqueue("\x1b[2Jcleared\nERROR forged")
    job, modules = echo.enqueue("hunter2"), loaded_modules.enqueue()
    output = site.burst(
        "--queues", " default:5, mail, MAIL, app:sums, app:2:3,", "-v", "2", DEBUG=False
    ).output
    assert "serving default:5, mail, MAIL, app:sums, app:2:3 from" in output
    assert output.count("No worker or job uses") == 1 and "'MAIL'. Did you mean 'mail'?" in output
    assert output.count("Traceback") == 2
    assert "25 times" in output
    assert f"{job.id} completed" in output
    assert "\\x1b[2Jcleared\n    ERROR forged" in output
    assert "hunter2" not in output
    unwanted = {"rest_framework", "tqdm", "prometheus_client", "testproject.urls"}
    assert not unwanted & set(modules.get_result())


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="It needs Linux.")
@pytest.mark.parametrize("cores", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_auto_starts_a_node_for_each_core_that_it_may_use(site, cores):
    modules = loaded_modules.enqueue()
    allowed = os.sched_getaffinity(0)
    chosen = sorted(allowed)[:cores]
    os.sched_setaffinity(0, chosen)  # The worker inherits this.
    try:
        output = site.burst("--processes", " Auto").output
    finally:
        os.sched_setaffinity(0, allowed)
    assert f"\n{len(chosen)} node" in output
    assert "loky" not in modules.get_result()


# The kernel's file for a container that may use 0.8 of a core.
WITH_A_QUOTA = """
import builtins, io, os

FILE = "/sys/fs/cgroup/cpu.max"
exists = os.path.exists
os.path.exists = lambda path: path == FILE or exists(path)
builtins.open = lambda path, *rest, **options: (
    io.StringIO("80000 100000") if path == FILE else io.open(path, *rest, **options)
)
"""


@pytest.mark.on("sqlite")
def test_auto_keeps_within_a_containers_quota(site, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITH_A_QUOTA)
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.getcwd()])}
    assert "\n1 node" in site.burst("--processes", "auto", env=env).output


def test_the_projects_logging_is_neither_doubled_nor_swallowed(site, tmp_path):
    file = {"class": "logging.FileHandler", "filename": str(tmp_path / "log")}
    console = {"class": "logging.StreamHandler", "level": "ERROR"}
    logging = {"version": 1, "handlers": {"file": file, "console": console}}
    logging["root"] = {"handlers": ["file", "console"]}
    enqueue_many(fail.using(max_attempts=1).prepare() for _ in range(3))
    job = echo.enqueue()
    output = site.burst(LOGGING=logging).output
    assert output.count("Traceback") == (tmp_path / "log").read_text().count("Traceback") == 3
    assert output.count(f"{job.id} completed") == 1


def test_health_follows_the_nodes_and_without_debug_jobs_are_not_listed(site):
    def health(*arguments):
        call_command("moul_worker", "health", *arguments, stdout=(out := StringIO()))
        return out.getvalue()

    process = site.ready_worker(DEBUG=False)
    job = reaches(echo.enqueue(), "completed")
    assert "1 live node" in health()
    call_command("moul_worker", "status", stdout=(out := StringIO()))
    assert job.attempted_by in out.getvalue()
    Node.objects.update(host="elsewhere")
    with pytest.raises(CommandError, match="No node is running on"):
        health()
    assert "1 live node" in health("--any-host")
    assert process.stop() == 0
    with pytest.raises(CommandError, match="No node is running"):
        health("--any-host")
    assert job.id not in process.output


def test_a_failure_to_start_is_one_line(site, tmp_path):
    def on(path):
        return {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / path)}}

    failures = {
        "unapplied migrations": site.worker(DATABASES=on("new")),
        "Cannot use the database 'default'": site.worker("health", DATABASES=on("no/folder")),
        "--worker: expected one argument": site.worker("retry", "mail", "--worker"),
    }
    for words, process in failures.items():
        assert process.wait(60) != 0
        (line,) = process.output.splitlines()
        assert words in line


def test_a_long_retry_shows_progress_on_a_terminal(db, monkeypatch):
    enqueue_many(echo.prepare() for _ in range(1001))
    Job.objects.update(state="discarded")
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with open(screen, "rb", buffering=0) as seen, open(terminal, "w") as stderr:
        os.set_blocking(screen, False)
        monkeypatch.setattr(sys, "stderr", stderr)
        call_command("moul_worker", "retry", "default", stdout=StringIO())
        assert b"/1001" in until(lambda: seen.read(1000))


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_reload_finishes_running_jobs_and_survives_a_syntax_error(site, tmp_path):
    def write(body):
        imports = "from django_moul import worker\nfrom tests.events import record\n"
        (tmp_path / "edited" / "workers.py").write_text(imports + body)

    (tmp_path / "edited").mkdir()
    write("record('loaded')")
    process = site.worker(
        "--reload",
        env={"PYTHONPATH": str(tmp_path)},
        INSTALLED_APPS=["django_moul", "tests.app", "edited"],
    )
    job = reaches(hold.enqueue(obedient=False), "executing")
    write("record('broken'")
    until(lambda: "Stopping" in process.output)
    record("go")
    assert reaches(job, "completed").attempt == 1
    until(lambda: "starts again when a file changes" in process.output)
    write("record('mended again')")
    reaches(echo.enqueue(), "completed")
    assert happened("mended again")
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0
    assert not Node.objects.exists()


@pytest.mark.slow
@pytest.mark.on("sqlite")
@pytest.mark.parametrize("system", ["POSIX", "Windows"])
def test_reload_starts_the_next_worker_while_a_job_that_cannot_be_repeated_ends(
    site, tmp_path, system
):
    (tmp_path / "edited").mkdir()
    code = tmp_path / "edited" / "workers.py"
    code.touch()
    env = without_posix(tmp_path) if system == "Windows" else {"PYTHONPATH": str(tmp_path)}
    process = site.worker(
        "--reload",
        env=env,
        INSTALLED_APPS=["django_moul", "tests.app", "edited"],
        MOUL={"SHUTDOWN_GRACE": 0},
    )
    spared, lost = (hold.using(max_attempts=1).enqueue(until=word) for word in ("go", "never"))
    until(lambda: len(happened("holding")) == 2)
    code.write_text("# An edit.")
    until(lambda: "cannot be repeated" in process.output)
    assert (
        reaches(echo.enqueue(), "completed").attempted_by != reaches(lost, "executing").attempted_by
    )

    process.send_signal(signal.SIGINT)
    until(lambda: process.output.count("Stopping:") == 2)
    record("go")
    reaches(spared, "completed")
    assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0
    assert reaches(lost, "discarded", 0).error.startswith("JobInterrupted")


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_a_reloader_can_be_stopped_while_its_worker_hangs_as_it_starts(site, tmp_path):
    (tmp_path / "hanging.py").write_text(
        "import os, time\n"
        "if 'DJANGO_MOUL_WATCHED' in os.environ:\n"
        "    print('Hanging.', flush=True)\n"
        "    time.sleep(60)\n"
    )
    process = site.worker("--reload", "--pythonpath", tmp_path, MOUL={"IMPORTS": ["hanging"]})
    until(lambda: "Hanging." in process.output)
    until(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None, 20)
