import shutil
import signal
import time

import pytest
from django.db import connection
from freezegun import freeze_time
from hypothesis import settings as hypothesis_settings

from tests.internals import Database, database, notify, registry, schedules
from tests.processes import Site

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would the servers that tests stop with it.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, workers would ignore this too.


def pytest_collection_modifyitems(items):
    """`@pytest.mark.on("postgresql", …)` keeps a test to the databases that it is about."""
    items[:] = [
        item
        for item in items
        if all(connection.vendor in mark.args for mark in item.iter_markers("on"))
    ]
    for item in items:
        # One failure of these shows a fault, even if the next run passes.
        if item.get_closest_marker("oracle") or item.path.stem in ("test_chaos", "test_races"):
            item.add_marker(pytest.mark.flaky(reruns=0))


@pytest.fixture(autouse=True)
def events_file(tmp_path, monkeypatch):
    (tmp_path / "events").touch()
    monkeypatch.setenv("TEST_EVENTS", str(tmp_path / "events"))


@pytest.fixture(autouse=True)
def forget_workers():
    """A worker that a test declares goes with it, so that the next test can use its name."""
    yield
    while_testing = registry.Origin.here().module_code
    for name, worker in list(registry.workers.items()):
        if worker.origin.module_code is while_testing:
            del registry.workers[name]


@pytest.fixture
def site(transactional_db, tmp_path):
    """Starts workers and other processes on the test's database, and kills them afterwards."""
    site = Site(tmp_path)
    yield site
    site.close()
    shutil.rmtree(notify.folder(database().connection), ignore_errors=True)


@pytest.fixture
def clock(monkeypatch):
    """A frozen clock, which a database server follows too."""
    monkeypatch.setattr(Database, "clock", lambda self: time.time())
    with freeze_time(
        "2030-01-01 12:00:00.123456", real_asyncio=True, ignore=["_pytest.timing"]
    ) as frozen:
        yield frozen


@pytest.fixture
def own_schedules():
    before = schedules.copy()
    schedules.clear()
    yield
    schedules.clear()
    schedules.update(before)
