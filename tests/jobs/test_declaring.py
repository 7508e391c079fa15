import asyncio
import functools
import subprocess
import sys

import pytest
from django.core.management import call_command
from django.core.management.base import SystemCheckError

from django_moul import InvalidJob, enqueue, worker
from django_moul.exceptions import DuplicateWorker
from django_moul.models import Job
from django_moul.testing import drain
from tests.app.workers import echo


@worker(name="billing.charge", aliases=["billing.bill"])
def charge(cents: int):
    """Take the money."""
    return cents


def test_a_worker_is_still_its_function():
    assert (charge(5), charge.__name__, charge.__doc__) == (5, "charge", "Take the money.")
    assert echo.name == "tests.app.workers.echo"


def test_an_alias_runs_the_backlog_of_an_old_name(db):
    job = charge.enqueue(5)
    Job.objects.update(worker="billing.bill")
    drain()
    assert job.get_result() == 5
    assert enqueue("billing.bill", {"cents": 1}).worker == "billing.charge"


@pytest.mark.parametrize("options", [{"name": "billing.charge"}, {"aliases": ["billing.bill"]}])
def test_two_workers_cannot_share_a_name(options):
    with pytest.raises(DuplicateWorker, match=r"test_declaring\.charge and .*other"):

        @worker(**options)
        def other(): ...


def test_workers_can_be_declared_before_django_is_set_up():
    code = "from django_moul import *\n@worker(unique=True)\ndef early(): return 7\nprint(early())"
    assert subprocess.check_output([sys.executable, "-c", code], env={}) == b"7\n"


def test_only_our_own_tasks_modules_are_imported(site, tmp_path):
    sources = {"ours": "import django_moul; print('found')", "theirs": "import not_installed"}
    for app, source in sources.items():
        (tmp_path / app).mkdir()
        (tmp_path / app / "tasks.py").write_text(source)
    apps = ["django_moul", *sources]
    code = "import django; django.setup()"
    process = site.python("-c", code, env={"PYTHONPATH": str(tmp_path)}, INSTALLED_APPS=apps)
    assert (process.wait(30), process.output) == (0, "found\n")


async def coroutine(): ...


def generator():
    yield


def undecorated(job):
    yield


def for_requests(get_response):
    return get_response


class ForRequests:
    def __init__(self, inner): ...

    def __call__(self, request): ...


@pytest.mark.parametrize(
    ("function", "options", "why"),
    [
        (coroutine, {"atomic": True}, "needs a sync handler"),
        (coroutine, {"retries": 3}, "Unknown option 'retries'"),
        (coroutine, {"delay": 3}, "Unknown option 'delay'"),
        (coroutine, {"retry_on": "OSError"}, "retry_on must be"),
        (coroutine, {"backoff": 5}, "backoff must be a function"),
        (coroutine, {"backoff": lambda: 5}, "backoff must be a function"),
        (coroutine, {"backoff": lambda job, attempt: 5}, "backoff must be a function"),
        (coroutine, {"backoff": lambda *, attempt: 5}, "backoff must be a function"),
        (coroutine, {"backoff": asyncio.sleep}, "backoff must be a function"),
        (coroutine, {"backoff": lambda attempt: (yield 5)}, "backoff must be a function"),
        (coroutine, {"fair": "account"}, "fair must name an argument in braces"),
        (generator, {}, "is a generator"),
        ("mail", {}, "takes a function"),
    ],
)
def test_a_bad_declaration_is_refused_at_once(function, options, why):
    with pytest.raises(InvalidJob, match=why):
        worker(function, **options)


def test_an_async_function_behind_a_sync_decorator_is_awaited(db):
    async def inner(n: int):
        return n + 1

    job = worker(functools.wraps(inner)(lambda **named: inner(**named))).enqueue(n=1)
    drain()
    assert job.get_result() == 2


@pytest.mark.parametrize(
    ("moul", "why"),
    [
        ({"LEESE": 5}, "Did you mean 'LEASE'"),
        ({"concurrency": 5}, "Did you mean 'CONCURRENCY'"),
        ({"LEASE": "30"}, "LEASE must be seconds"),
        ({"LEASE": 0.1}, "a second or more"),
        ({"DATABASE": "jobs"}, "an alias in DATABASES"),
        ({"DEFAULTS": {"max_attemps": 3}}, "Did you mean 'max_attempts'"),
        ({"IMPORTS": "shop.jobs"}, "IMPORTS must be a list"),
        ({"IMPORTS": ["tests.app.wrokers"]}, "no module is named 'tests.app.wrokers'"),
        ({"MIDDLEWARE": ["shop.nowhere"]}, "No module named 'shop'"),
        ({"MIDDLEWARE": ["django.middleware.common.CommonMiddleware"]}, "for requests"),
        ({"MIDDLEWARE": [f"{__name__}.ForRequests"]}, "for requests"),
        ({"MIDDLEWARE": [f"{__name__}.for_requests"]}, "for requests"),
        ({"MIDDLEWARE": [f"{__name__}.generator"]}, "must take the running job"),
        ({"MIDDLEWARE": [f"{__name__}.undecorated"]}, "@contextmanager"),
        ({"MIDDLEWARE": ["math.pi"]}, "must take the running job"),
        ({"DEFAULTS": {"backoff": lambda: 5}}, "backoff must be a function"),
        ({"DEFAULTS": {"fair": "account"}}, "in braces"),
        ({"WORKERS": {"other.*": {"fair": "account"}}}, "in braces"),
        ({"API_WORKERS": ["SendEmail"]}, "unknown worker 'SendEmail'"),
        ([], "MOUL must be a dict"),
    ],
)
def test_a_mistaken_setting_fails_the_system_check(db, settings, moul, why):
    settings.MOUL = moul
    with pytest.raises(SystemCheckError, match=why):
        call_command("check")


def test_a_mistaken_key_is_not_echoed(db, settings):
    settings.MOUL = {"ADMIN_KEY": b"hunter2"}
    with pytest.raises(SystemCheckError, match="ADMIN_KEY") as error:
        call_command("check")
    assert "hunter2" not in str(error.value)
