import pytest

from django_moul import InvalidJob, current_job, worker
from django_moul.testing import drain


@worker
async def sleep_without_await():
    current_job().sleep("nap", 1)


@worker
async def step_without_await():
    current_job().step("count", len, [])


@worker
def call_the_function_too_soon():
    current_job().step("count", len([]))


@pytest.mark.parametrize(
    ("handler", "cure"),
    [
        (sleep_without_await, "asleep"),
        (step_without_await, "astep"),
        (call_the_function_too_soon, "without calling it"),
    ],
)
def test_a_misused_step_is_told_the_cure(db, handler, cure):
    handler.enqueue()
    with pytest.raises(InvalidJob, match=cure):
        drain()
