from functools import partial

import pytest

from django_moul import runtime as rt

from .actors import Boom, after, cancel_after, clock, context_chain, sleeper


async def test_all_returns_results_in_input_order():
    assert await rt.all([after(3, "a"), after(1, "b"), after(2, "c")]) == ["a", "b", "c"]
    assert clock() == 3
    assert await rt.all([]) == []


async def test_max_concurrent_starts_the_next_task_when_one_ends(log):
    async def timed(seconds):
        log.append(clock())
        return await after(seconds, seconds)()

    assert await rt.all((partial(timed, n) for n in (5, 2, 1)), max_concurrent=2) == [5, 2, 1]
    assert log == [0, 0, 2]


async def test_failure_in_all_cancels_the_running_and_starts_no_more(log):
    tasks = [sleeper(log, "running"), after(1, Boom()), sleeper(log, "queued")]
    with pytest.raises(Boom):
        await rt.all(tasks, max_concurrent=2)
    assert log == [("running", 1)]


@pytest.mark.parametrize("grace", [0, 5])
async def test_cancelling_all_starts_no_more(log, grace):
    tasks = [sleeper(log, name) for name in "abc"]
    task = await cancel_after(1, partial(rt.all, tasks, max_concurrent=2), grace=grace)
    assert task.cancelled
    assert sorted(log) == [("a", 1), ("b", 1)]


async def test_max_concurrent_below_one_is_refused():
    with pytest.raises(ValueError, match="max_concurrent"):
        await rt.all([rt.pause], max_concurrent=0)


async def test_any_returns_the_first_success_and_cancels_the_rest(log):
    tasks = [sleeper(log, "running"), after(1, "value"), sleeper(log, "queued")]
    assert await rt.any(tasks, max_concurrent=2) == "value"
    assert log == [("running", 1)]


async def test_any_fails_with_an_earlier_failure_or_with_no_tasks():
    with pytest.raises(Boom):
        await rt.any([after(2, "value"), after(1, Boom())])
    with pytest.raises(ValueError, match="at least one"):
        await rt.any([])


async def test_any_can_wait_past_failures_for_a_success():
    assert await rt.any([after(1, Boom()), after(2, "value")], allow_failure=True) == "value"


async def test_any_raises_the_failures_when_nothing_succeeds():
    errors = [Boom(1), Boom(2)]
    with pytest.raises(Boom) as caught:
        await rt.any([after(2, errors[0]), after(1, errors[1])], allow_failure=True)
    assert context_chain(caught.value) == errors


async def test_lazy_runs_once_when_first_awaited():
    lazy = rt.Lazy(after(1, "value"))
    await rt.sleep(5)
    assert await rt.all([lazy.wait, lazy.wait]) == ["value", "value"]
    assert await lazy.wait() == "value"
    assert clock() == 6


async def test_lazy_keeps_its_error():
    lazy = rt.Lazy(after(1, Boom()))
    for _ in range(2):
        with pytest.raises(Boom):
            await lazy.wait()
    assert clock() == 1


async def test_lazy_goes_on_while_one_waiter_remains():
    lazy = rt.Lazy(after(2, "value"))
    assert await rt.all([partial(rt.with_timeout_opt, 1, lazy.wait), lazy.wait]) == [None, "value"]
    assert clock() == 2


@pytest.mark.parametrize("return_at", [1.5, 2.5], ids=["during cleanup", "after cleanup"])
async def test_abandoned_lazy_is_cancelled_and_the_next_wait_restarts_it(log, return_at):
    runs = iter([sleeper(log, cleanup=1), after(1, "value")])
    lazy = rt.Lazy(lambda: next(runs)())

    async def latecomer():
        await rt.sleep(return_at)
        return await lazy.wait()

    impatient = partial(rt.with_timeout_opt, 1, lazy.wait)
    assert await rt.all([impatient, impatient, latecomer]) == [None, None, "value"]
    assert log == [("cleaned", 2)]
    assert clock() == max(2, return_at) + 1
