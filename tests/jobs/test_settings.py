from datetime import timedelta

import pytest
from django.core.management import call_command
from django.core.management.base import SystemCheckError
from freezegun import freeze_time

from django_moul import worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.app.workers import aecho, echo, fail
from tests.internals import conf, prune

pytestmark = pytest.mark.django_db


@worker(name="search.index", queue="own", priority=2, max_attempts=4)
def index(doc: int): ...


def test_workers_setting_stands_between_the_decorator_and_using(settings):
    settings.MOUL = {
        "WORKERS": {
            "search.index": {"priority": 7},
            "*": {"queue": "everything"},
            "search.*": {"queue": "search", "priority": 5, "unique": True},
        }
    }
    job = index.enqueue(1)
    assert (job.queue, job.priority, job.max_attempts) == ("search", 7, 4)
    assert index.enqueue(1) == job
    assert index.using(queue="now").enqueue(1).queue == "now"
    assert echo.enqueue().queue == "everything"


@pytest.mark.parametrize(
    ("moul", "why"),
    [
        ({"WORKERS": ["search.*"]}, "WORKERS must be a dict"),
        ({"WORKERS": {"search.*": "search"}}, "dicts of options"),
        ({"WORKERS": {"other.*": {"qeue": "a"}}}, r"'other\.\*'.*Did you mean 'queue'"),
        ({"WORKERS": {"serch.index": {"queue": "a"}}}, "Did you mean 'search.index'"),
        ({"WORKERS": {aecho.name: {"atomic": True}}}, "needs a sync handler"),
        ({"ADMIN_KEY": "two\nlines"}, "line break"),
    ],
)
def test_a_setting_that_could_not_work_fails_the_system_check(settings, moul, why):
    settings.MOUL = moul
    with pytest.raises(SystemCheckError, match=why):
        call_command("check")


@pytest.mark.parametrize("key", ["secret\n", " secret\r\n", "\N{BYTE ORDER MARK}secret"])
def test_an_admin_key_read_from_a_file_works(client, settings, key):
    settings.MOUL = {"ADMIN_KEY": key}
    response = client.get("/api/moul/default/records", headers={"X-Admin-Key": "secret"})
    assert response.status_code == 200


def test_modules_that_mention_us_are_imported_from_an_apps_packages(site, tmp_path):
    ours = "import django_moul; print(__name__)"
    sources = {
        "a/tasks/__init__.py": ours,
        "b/tasks/__init__.py": "",
        "b/tasks/mail/digest.py": ours,
        "b/tasks/celery_jobs.py": "import not_installed",
        "b/tasks/test_digest.py": ours,
        "b/workers/__init__.py": "",
        "b/workers/nightly.py": ours,
    }
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    code = "import django; django.setup()"
    apps = ["django_moul", "a", "b"]
    process = site.python("-c", code, env={"PYTHONPATH": str(tmp_path)}, INSTALLED_APPS=apps)
    assert process.wait(30) == 0
    assert process.output.split() == ["a.tasks", "b.tasks.mail.digest", "b.workers.nightly"]


def states_after_pruning(days):
    with freeze_time(timedelta(days=days)):
        sum(prune(lambda worker: conf.settings().keep_completed))
    return dict(Job.objects.values_list("id", "state"))


def test_keep_completed_none_means_for_ever(settings):
    job = echo.enqueue()
    drain()
    settings.MOUL = {"KEEP_COMPLETED": None}
    assert states_after_pruning(days=9000) == {job.id: "completed"}
    settings.MOUL = {}
    assert states_after_pruning(days=8) == {}


def test_discarded_jobs_stay_until_keep_discarded(settings):
    doomed = fail.using(max_attempts=1)
    echo.using(id="stuck", after=doomed.using(id="dead").enqueue()).enqueue()
    needed = doomed.using(id="needed").enqueue()
    echo.using(id="clean-up", after=needed, when="discarded", queue="unserved").enqueue()
    drain(queues=["default"], raise_errors=False)
    assert len(states_after_pruning(days=9000)) == 4
    settings.MOUL = {"KEEP_DISCARDED": timedelta(days=30)}
    assert len(states_after_pruning(days=29)) == 4
    assert "dead" not in states_after_pruning(days=31)
    with freeze_time(timedelta(days=31)):
        drain(queues=["default"])
    assert states_after_pruning(days=62).keys() == {"needed", "clean-up"}
