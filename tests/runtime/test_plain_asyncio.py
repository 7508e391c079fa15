import asyncio
from contextlib import suppress
from functools import partial

import anyio
import pytest

from django_moul import runtime as rt

from .actors import FOREVER, Boom, after, cancel_after, clock, sleeper, together


async def asyncio_timeout(seconds, f):
    async with asyncio.timeout(seconds):
        return await f()


async def asyncio_wait_for(seconds, f):
    return await asyncio.wait_for(f(), seconds)


async def anyio_fail_after(seconds, f):
    with anyio.fail_after(seconds):
        return await f()


timeouts = pytest.mark.parametrize("timeout", [asyncio_timeout, asyncio_wait_for, anyio_fail_after])


@timeouts
@pytest.mark.parametrize("protected", [False, True])
async def test_foreign_timeout_fires_inside_a_task_and_does_not_stick(timeout, protected):
    async def child():
        with pytest.raises(TimeoutError):
            await timeout(1, after(FOREVER))
        await rt.sleep(1)
        return rt.is_being_cancelled(), clock()

    f = partial(rt.protect_from_cancel, child) if protected else child
    assert await rt.all([f]) == [(False, 2)]


@timeouts
async def test_foreign_timeout_cancels_a_group(log, timeout):
    with pytest.raises(TimeoutError):
        await rt.all([partial(timeout, 1, partial(together, sleeper(log)))])
    assert log == [("cleaned", 1)]


@timeouts
@pytest.mark.parametrize("cancel_at", [1, 2])
async def test_foreign_timeout_lets_our_cancellation_through(timeout, cancel_at):
    async def child():
        with suppress(TimeoutError):
            await timeout(2, after(FOREVER))
        await rt.sleep(1)

    assert (await cancel_after(cancel_at, child)).cancelled
    assert clock() == cancel_at


async def test_asyncio_timeout_waits_for_a_protected_block(log):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1):
            log.append(await rt.protect_from_cancel(after(2, "value")))
            await asyncio.sleep(FOREVER)
    assert (log, clock()) == (["value"], 2)


async def test_asyncio_timeout_that_ends_with_a_protected_block_leaves_no_cancellation():
    async with asyncio.timeout(1):
        await rt.protect_from_cancel(after(2))
    await asyncio.sleep(1)
    assert clock() == 3


async def test_asyncio_timeout_works_during_the_grace():
    async def child():
        await rt.handle_cancellation(after(FOREVER))
        with pytest.raises(TimeoutError):
            await asyncio_timeout(1, after(FOREVER))
        await asyncio.sleep(1)
        return clock()

    assert (await cancel_after(1, child, grace=9)).try_wait() == 3


async def test_plain_task_stays_cancelled_after_handle_cancellation(loop, log):
    async def plain():
        log.append(await rt.handle_cancellation(after(FOREVER), default="handled"))
        log.append(rt.is_being_cancelled())
        await asyncio.sleep(1)

    task = asyncio.create_task(plain())
    loop.call_later(1, task.cancel)
    await asyncio.wait([task])
    assert task.cancelled()
    assert log == ["handled", True]


async def test_failure_in_an_asyncio_task_group_does_not_cancel_our_task():
    async def child():
        with pytest.raises(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(after(1, Boom())())
        await rt.sleep(1)
        return rt.is_being_cancelled()

    assert await rt.all([child]) == [False]


async def test_slow_cleanup_in_an_asyncio_task_group_does_not_spin(loop):
    async def slow_to_close():
        try:
            await asyncio.sleep(FOREVER)
        finally:
            await asyncio.sleep(1)

    async def child():
        async with asyncio.TaskGroup() as group:
            group.create_task(slow_to_close())

    assert (await cancel_after(1, child)).cancelled
    assert clock() == 2
    assert loop.callbacks_scheduled < 700


@pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="needs Python 3.12")
async def test_groups_work_under_an_eager_task_factory(loop, log):
    async def body(group):
        group.spawn(sleeper(log)).cancel()
        await group.return_immediately()
        log.append("next line")

    loop.set_task_factory(asyncio.eager_task_factory)
    await rt.with_task_group(body)
    assert log == [("cleaned", 0)]
