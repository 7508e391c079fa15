import pytest
from freezegun import freeze_time


@pytest.fixture
def clock():
    with freeze_time(
        "2030-01-01 12:00:00.123456", real_asyncio=True, ignore=["_pytest.timing"]
    ) as frozen:
        yield frozen
