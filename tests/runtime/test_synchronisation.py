from functools import partial

import pytest

from django_moul import runtime as rt

from .actors import FOREVER, Boom, after, cancel_after, clock, together

locks = pytest.mark.parametrize("make", [rt.Mutex, partial(rt.Semaphore, 1)])


def drain(queue):
    return list(iter(queue.try_get, None))


@locks
async def test_lock_is_handed_over_in_order(log, make):
    lock = make()

    async def take(name):
        async with lock:
            log.append(name)
            await rt.pause()

    async def let_go():
        lock.release()
        assert not lock.try_acquire()

    assert lock.try_acquire()
    await together(*(partial(take, name) for name in "abc"), let_go)
    assert log == ["a", "b", "c"]


@locks
async def test_surplus_release_is_refused(make):
    with pytest.raises(RuntimeError, match="more often than acquired"):
        make().release()


async def test_semaphore_can_start_partly_taken():
    semaphore = rt.Semaphore(3, initial_value=2)
    assert [semaphore.try_acquire() for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize(
    "make",
    [
        partial(rt.Semaphore, 0),
        partial(rt.Semaphore, 1, initial_value=2),
        partial(rt.Blocking, -1),
        partial(rt.DiscardOldest, 0),
        partial(rt.DiscardLatest, 0),
    ],
)
async def test_impossible_size_is_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()


async def test_queue_refuses_a_bare_size():
    with pytest.raises(TypeError, match="Blocking"):
        rt.Queue(10)


def acquiring():
    semaphore = rt.Semaphore(1, initial_value=0)
    return semaphore.acquire, semaphore.release, semaphore.try_acquire


def getting():
    queue = rt.Queue()
    return queue.get, partial(queue.try_put, "item"), queue.try_get


def putting():
    queue, taken = rt.Queue(rt.Blocking(0)), []
    return partial(queue.put, "item"), lambda: taken.extend(drain(queue)), lambda: not taken


def signalling():
    cond, woken = rt.Cond(), []

    async def second_waiter():
        await cond.wait()
        woken.append(True)

    return cond.wait, cond.signal, lambda: woken, second_waiter


@pytest.mark.parametrize("situation", [acquiring, getting, putting, signalling])
@pytest.mark.parametrize("granted_first", [False, True])
@pytest.mark.parametrize("grace", [0, FOREVER])
async def test_cancelled_waiter_consumes_only_what_it_was_granted(
    log, situation, granted_first, grace
):
    wait, grant, is_unconsumed, *others = situation()

    async def waiter():
        await wait()
        log.append("succeeded")
        await rt.sleep(1)
        log.append("missed its cancellation")

    async def body(group):
        task = group.spawn(waiter)
        for other in others:
            group.spawn_bg(other, no_wait=True)
        await rt.sleep(1)
        cancel = partial(task.cancel, grace=grace)
        for step in (grant, cancel) if granted_first else (cancel, grant):
            step()

    await rt.with_task_group(body)
    assert log == ["succeeded"] * granted_first
    assert bool(is_unconsumed()) != granted_first


async def test_calls_that_need_not_wait_succeed_in_a_cancelled_task():
    queue, timer, lazy = rt.Queue(), rt.Timer(0), rt.Lazy(after(0, "value"))
    await lazy.wait()

    async def child():
        await rt.handle_cancellation(after(FOREVER))
        await rt.Mutex().acquire()
        await timer.wait()
        await queue.put(await lazy.wait())
        return await queue.get()

    assert (await cancel_after(1, child)).try_wait() == "value"


async def test_signal_wakes_the_oldest_and_broadcast_the_rest(log):
    cond = rt.Cond()
    cond.signal()

    async def wait(name):
        await cond.wait()
        log.append((name, clock()))

    async def wake():
        await rt.sleep(1)
        cond.signal()
        await rt.sleep(1)
        cond.broadcast()

    await together(*(partial(wait, name) for name in "abc"), wake)
    assert log == [("a", 1), ("b", 2), ("c", 2)]


@pytest.mark.parametrize(("size", "resumed_at"), [(0, [1, 2, 3]), (1, [0, 1, 2])])
async def test_blocked_writers_resume_in_order(log, size, resumed_at):
    queue = rt.Queue(rt.Blocking(size))

    async def write(item):
        await queue.put(item)
        log.append((item, clock()))

    async def read():
        for item in "abc":
            await rt.sleep(1)
            assert await queue.get() == item

    await together(*(partial(write, item) for item in "abc"), read)
    assert log == list(zip("abc", resumed_at, strict=True))


@pytest.mark.parametrize(("kind", "kept"), [(rt.DiscardOldest, [2, 3]), (rt.DiscardLatest, [1, 2])])
async def test_full_discarding_queue_drops_an_item(kind, kept):
    queue = rt.Queue(kind(2))
    for item in (1, 2, 3):
        await queue.put(item)
    assert not queue.try_put(4)
    assert drain(queue) == kept
    assert queue.try_get("empty") == "empty"


@pytest.mark.parametrize("clear", [False, True])
async def test_closed_queue_refuses_puts_and_drains_unless_cleared(clear):
    queue = rt.Queue()
    await queue.put("item")
    queue.close(clear=clear)
    with pytest.raises(rt.QueueAlreadyClosed):
        await queue.put("another")
    if not clear:
        assert await queue.get() == "item"
    with pytest.raises(rt.QueueAlreadyClosed):
        await queue.get()
    with pytest.raises(rt.QueueAlreadyClosed):
        queue.try_get()


@pytest.mark.parametrize("call", [rt.Queue.get, partial(rt.Queue.put, item="item")])
async def test_closing_fails_blocked_calls_with_the_given_error(loop, call):
    queue = rt.Queue(rt.Blocking(0))
    loop.call_later(1, queue.close, Boom())
    with pytest.raises(Boom):
        await call(queue)
    with pytest.raises(Boom):
        queue.try_get()


async def test_timer_wakes_every_waiter_and_stays_expired():
    timer = rt.Timer(2)
    await rt.sleep(1)
    await together(timer.wait, timer.wait)
    await timer.wait()
    assert clock() == 2


async def test_refresh_postpones_a_timer_or_restarts_it(loop):
    timer = rt.Timer(2)
    loop.call_later(1, timer.refresh)
    await timer.wait()
    assert clock() == 3
    timer.refresh()
    await timer.wait()
    assert clock() == 5


@pytest.mark.parametrize(("error", "expected"), [(None, rt.TimerCancelled), (Boom(), Boom)])
async def test_cancelled_timer_fails_its_waiters_for_good(loop, error, expected):
    timer = rt.Timer(2)
    loop.call_later(1, timer.cancel, error)
    for _ in range(2):
        with pytest.raises(expected):
            await timer.wait()
        timer.refresh()
    assert clock() == 1
