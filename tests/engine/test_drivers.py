"""The drivers that a site may have in place of the ones that we recommend."""

import os

import pytest
from django.core import checks
from django.db import connection

from django_moul import Limit, enqueue_many, worker
from django_moul.models import Job
from tests.app.models import Counter
from tests.app.workers import aecho, echo, fail
from tests.engine.support import acount, count
from tests.events import happened, record

pytestmark = pytest.mark.on("postgresql", "mysql")

# What makes Django use the other driver, and that driver's name.
SWITCHES = {
    "postgresql": ("import sys; sys.modules['psycopg'] = None", "psycopg2"),
    "mysql": ("import pymysql; pymysql.install_as_MySQLdb()", "pymysql"),
}


@worker(atomic=True, limit=Limit(running=1))
def count_once():
    count()


@worker(unique=True)
def name_driver():
    return connection.Database.__name__


@worker
def read_and_set():
    read, write = {
        "postgresql": ("SELECT current_setting('lock_timeout')", "SET lock_timeout = 5"),
        "mysql": ("SELECT IF(@mine, '5', '0')", "SET @mine = 5"),
    }[connection.vendor]
    with connection.cursor() as cursor:
        cursor.execute(read)
        record("read", value=cursor.fetchone()[0])
        cursor.execute(write)


def enqueue_some_of_everything():
    first = echo.enqueue("100% 'quoted' 😀")
    aecho.using(after=[first]).enqueue()
    fail.using(max_attempts=2).enqueue()
    name_driver.enqueue()
    name_driver.enqueue()
    enqueue_many(each.prepare() for each in [count, acount, count_once, read_and_set] * 5)
    echo.using(delay=60).enqueue().cancel()


def other_driver(folder):
    """Its name, and the environment in which a process uses it."""
    switch, name = SWITCHES[connection.vendor]
    (folder / "sitecustomize.py").write_text(switch)
    return name, {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}


def test_jobs_run_through_the_other_driver(site, tmp_path):
    name, env = other_driver(tmp_path)
    options = {"init_command": "SET sql_mode = 'STRICT_TRANS_TABLES'"} if name == "pymysql" else {}
    settings = {"env": env, "DATABASES": {"default": site.database | {"OPTIONS": options}}}
    Counter.objects.create(name="n")

    assert site.call(enqueue_some_of_everything, **settings).wait(60) == 0
    process = site.burst("--concurrency", 2, **settings)

    assert "will retry" not in process.output
    assert Job.objects.get(worker=name_driver.name).result == name
    assert happened("ran", value="100% 'quoted' 😀")
    assert [event.value for event in happened("read")] == ["0"] * 5
    assert Counter.objects.get().value == 15
    assert [Job.objects.filter(state=s).count() for s in ("completed", "discarded")] == [23, 2]


@pytest.mark.on("mysql")
def test_oracles_connector_is_refused_by_name(site):
    databases = {"default": site.database | {"ENGINE": "mysql.connector.django"}}
    process = site.python("-m", "django", "check", DATABASES=databases)
    assert process.wait(60) == 1
    assert "django_moul.E005" in process.output


@pytest.mark.on("mysql")
def test_a_server_without_skip_locked_is_refused(db, monkeypatch):
    assert not checks.run_checks(tags=["moul"], databases=["default"])
    monkeypatch.setattr(connection.features, "has_select_for_update_skip_locked", False)
    (error,) = checks.run_checks(tags=["moul"], databases=["default"])
    assert "SKIP LOCKED" in error.msg
