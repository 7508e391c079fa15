import asyncio
import contextvars
from functools import partial

import pytest

from django_moul import runtime as rt

from .actors import FOREVER, Boom, after, cancel_after, clock, sleeper, together


async def test_task_cancelled_before_it_starts_still_runs_its_first_lines(log):
    async def body(group):
        group.spawn(sleeper(log)).cancel()

    await rt.with_task_group(body)
    assert log == [("cleaned", 0)]


async def test_waiting_on_a_cancelled_task_is_an_ordinary_error():
    task = await cancel_after(1, after(FOREVER))
    with pytest.raises(rt.WaitedTaskAlreadyCancelled) as caught:
        await task.wait()
    assert isinstance(caught.value, Exception)
    assert not rt.is_being_cancelled()


async def test_cancelling_a_waiter_spares_the_task_it_waits_on():
    async def body(group):
        task = group.spawn(after(2, "value"))
        assert (await cancel_after(1, task.wait)).cancelled
        assert await task.wait() == "value"

    await rt.with_task_group(body)


async def test_try_wait_gives_nothing_then_the_value_or_the_error():
    async def body(group):
        good = group.spawn(after(1, "value"))
        bad = group.spawn(after(1, Boom()), allow_failure=True)
        assert (good.try_wait(), bad.try_wait("not yet"), good.done) == (None, "not yet", False)
        await rt.sleep(2)
        good.cancel()
        assert good.try_wait() == "value"
        with pytest.raises(Boom):
            bad.try_wait()

    await rt.with_task_group(body)


@pytest.mark.parametrize(
    ("sleep", "seconds", "times"),
    [(rt.sleep, 0, 100), (rt.sleep, FOREVER, 100), (asyncio.sleep, FOREVER, 10)],
)
async def test_caught_cancellation_returns_at_every_suspension(log, sleep, times, seconds):
    async def stubborn():
        await rt.handle_cancellation(after(FOREVER))
        for _ in range(times):
            try:
                await sleep(seconds)
            except asyncio.CancelledError:
                log.append(clock())

    await cancel_after(1, stubborn)
    assert log == [1] * times


async def test_cancellation_skips_except_exception_but_not_finally(log):
    async def child():
        try:
            await rt.sleep(FOREVER)
        except Exception:
            log.append("except")
        finally:
            log.append("finally")

    await cancel_after(1, child)
    assert log == ["finally"]


async def test_handled_cancellation_leaves_the_task_cancelled():
    async def child():
        return [
            await rt.handle_cancellation(after(0, "value")),
            rt.is_being_cancelled(),
            await rt.handle_cancellation(after(FOREVER)),
            rt.is_being_cancelled(),
            await rt.handle_cancellation(after(FOREVER), default="default"),
        ]

    assert (await cancel_after(1, child)).try_wait() == ["value", False, None, True, "default"]


@pytest.mark.parametrize("grace", [0, FOREVER])
async def test_protected_block_finishes_and_the_next_suspension_is_cancelled(log, grace):
    async def child():
        log.append(await rt.protect_from_cancel(after(2, "first")))
        log.append(await rt.protect_from_cancel(after(2, "second")))
        await asyncio.sleep(0)
        log.append("went on")

    await cancel_after(1, child, grace=grace)
    assert log == ["first", "second"]


async def test_outer_protection_outlasts_the_inner():
    async def outer():
        await rt.protect_from_cancel(after(2))
        await rt.sleep(2)
        return rt.is_being_cancelled()

    async def child():
        return await rt.protect_from_cancel(outer), rt.is_being_cancelled(), clock()

    assert (await cancel_after(1, child)).try_wait() == (False, True, 4)


async def test_protected_cleanup_after_a_cancelled_pause_takes_its_full_time():
    async def child():
        try:
            while True:
                await rt.pause()
        finally:
            await rt.protect_from_cancel(after(5))

    await cancel_after(0, child)
    assert clock() == 5


async def test_timeout_inside_protection_still_fires():
    timeout = partial(rt.with_timeout_opt, 2, after(FOREVER), default="timed out")
    task = await cancel_after(1, partial(rt.protect_from_cancel, timeout))
    assert (task.try_wait(), clock()) == ("timed out", 2)


async def test_protected_block_shares_its_callers_context_variables():
    variable = contextvars.ContextVar("variable")
    variable.set(1)

    async def increment():
        variable.set(variable.get() + 1)

    await rt.protect_from_cancel(increment)
    assert variable.get() == 2


async def test_protected_wait_is_not_woken_by_sticky_cancellation(loop):
    await cancel_after(1, partial(rt.protect_from_cancel, after(FOREVER)))
    assert loop.callbacks_scheduled < 50


def closer(log, seconds):
    """Cleans up as libraries do, with an unprotected await."""

    async def actor():
        try:
            await asyncio.sleep(FOREVER)
        finally:
            try:
                await asyncio.sleep(seconds)
                log.append(("closed", clock()))
            except asyncio.CancelledError:
                log.append(("cut short", clock()))

    return actor


NESTINGS = {
    "directly": lambda f: f,
    "in a group": lambda f: partial(together, f),
    "under a timeout": lambda f: partial(rt.with_timeout, FOREVER, f),
    "in nested groups": lambda f: partial(together, partial(rt.all, [f]), after(FOREVER)),
}
nestings = pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)


@nestings
@pytest.mark.parametrize(
    ("grace", "ending"), [(0, ("cut short", 1)), (2, ("cut short", 3)), (9, ("closed", 4))]
)
async def test_cleanup_may_await_until_the_grace_runs_out(log, nest, grace, ending):
    await cancel_after(1, nest(closer(log, 3)), grace=grace)
    assert log == [ending]


@nestings
@pytest.mark.parametrize(("grace", "ends_at"), [(0, 2), (1, 3), (50, 6)])
async def test_second_cancel_can_only_shorten_the_grace(log, nest, grace, ends_at):
    async def body(group):
        task = group.spawn(nest(closer(log, FOREVER)))
        await rt.sleep(1)
        task.cancel(grace=5)
        await rt.sleep(1)
        task.cancel(grace=grace)

    await rt.with_task_group(body)
    assert log == [("cut short", ends_at)]


@nestings
async def test_library_cleanup_that_only_yields_needs_no_grace(log, nest):
    async def child():
        try:
            await nest(after(FOREVER))()
        finally:
            for _ in range(10):
                await asyncio.sleep(0)
            log.append("closed")
            while True:
                await asyncio.sleep(0)

    assert (await cancel_after(1, child)).cancelled
    assert log == ["closed"]


async def test_grace_applies_to_a_task_that_has_not_started(log):
    async def body(group):
        group.spawn(closer(log, 3)).cancel(grace=5)

    await rt.with_task_group(body)
    assert log == [("closed", 3)]


async def test_group_opened_during_the_grace_runs_until_it_ends(log):
    async def child():
        try:
            await rt.sleep(FOREVER)
        finally:
            await together(sleeper(log))

    await cancel_after(1, child, grace=5)
    assert log == [("cleaned", 6)]
