import asyncio
from functools import partial

import pytest

from django_moul import runtime as rt

from .actors import FOREVER, Boom, after, clock, sleeper

both_forms = pytest.mark.parametrize("timeout", [rt.with_timeout, rt.with_timeout_opt])


@both_forms
async def test_outcome_before_the_deadline_comes_out_at_once(timeout):
    assert await timeout(9, after(1, "value")) == "value"
    with pytest.raises(Boom):
        await timeout(9, after(1, Boom()))
    assert clock() == 2


async def test_timeout_is_reported_after_the_cleanup(log):
    slow = sleeper(log, cleanup=1)
    with pytest.raises(TimeoutError):
        await rt.with_timeout(1, slow)
    with pytest.raises(Boom):
        await rt.with_timeout(1, slow, error=Boom())
    assert await rt.with_timeout_opt(1, slow) is None
    assert await rt.with_timeout_opt(1, slow, default="late") == "late"
    assert [time for _, time in log] == [2, 4, 6, 8]


@both_forms
async def test_value_protected_past_the_deadline_is_kept(timeout):
    assert await timeout(1, partial(rt.protect_from_cancel, after(2, "value"))) == "value"


@both_forms
async def test_failing_cleanup_replaces_the_timeout(log, timeout):
    with pytest.raises(Boom):
        await timeout(1, sleeper(log, error=Boom()))


@pytest.mark.parametrize("inner_seconds", [1.5, 9])
async def test_outer_timeout_reaches_the_inner_as_cancellation(log, inner_seconds):
    async def inner():
        with pytest.raises(asyncio.CancelledError):
            await rt.with_timeout(inner_seconds, sleeper(log, cleanup=1))
        await rt.pause()

    with pytest.raises(TimeoutError):
        await rt.with_timeout(1, inner)
    assert log == [("cleaned", 2)]


async def test_inner_timeout_leaves_the_outer_untouched():
    async def inner():
        await rt.with_timeout_opt(1, after(FOREVER))
        await rt.sleep(1)
        return clock()

    assert await rt.with_timeout(9, inner) == 2


@both_forms
async def test_zero_timeout_keeps_a_value_that_needs_no_waiting(timeout):
    async def instant():
        return "value"

    assert await timeout(0, instant) == "value"


async def test_item_that_arrives_with_the_deadline_is_kept(loop):
    queue = rt.Queue()
    loop.call_later(1, queue.try_put, "item")
    assert await rt.with_timeout(1, queue.get) == "item"


async def test_functions_own_timeout_error_is_not_taken_for_the_deadline():
    with pytest.raises(TimeoutError, match="its own"):
        await rt.with_timeout_opt(9, after(1, TimeoutError("its own")))
