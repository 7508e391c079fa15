import time

import pytest
from freezegun import freeze_time

from tests.internals import Database, schedules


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
