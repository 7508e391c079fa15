from functools import partial

import pytest

from django_moul import runtime as rt

from .actors import Boom, after, cancel_after, clock


def scripted(log, *outcomes):
    """Logs the time of each call, and ends it with the next outcome, without suspending."""
    remaining = iter(outcomes)

    async def actor():
        log.append(clock())
        outcome = next(remaining)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return actor


async def run_loop(f, **options):
    async def body(group):
        group.spawn_loop(f, **options)

    await rt.with_task_group(body)


@pytest.mark.parametrize(
    ("strategy", "starts"),
    [
        (rt.ExponentialDelay(0.2, 2, 0.6), [0, 0.2, 0.6, 1.2]),
        (rt.FixedDelay(2), [0, 2, 4, 6]),
        (rt.Immediate(), [0, 0, 0, 0]),
    ],
)
async def test_calls_are_spaced_by_the_strategy(log, strategy, starts):
    assert await rt.retry(strategy, scripted(log, Boom(), Boom(), Boom(), "value")) == "value"
    assert log == starts


async def test_max_retry_allows_one_more_call_than_it_says(log):
    with pytest.raises(Boom, match="2"):
        await rt.retry(rt.Immediate(), scripted(log, *map(Boom, range(9))), max_retry=2)
    assert len(log) == 3


async def test_negative_max_retry_is_refused():
    with pytest.raises(ValueError, match="max_retry"):
        await rt.retry(rt.Immediate(), rt.pause, max_retry=-1)


async def test_fatal_error_ends_an_endless_retry(log):
    f = scripted(log, Boom(), KeyError(), "value")
    with pytest.raises(KeyError):
        await rt.retry(rt.Immediate(), f, fatal_error=lambda error: isinstance(error, KeyError))
    assert len(log) == 2


@pytest.mark.parametrize("cancel_at", [1, 3], ids=["in the call", "in the delay"])
async def test_cancellation_ends_an_endless_retry(log, cancel_at):
    async def f():
        log.append(clock())
        await after(2, Boom())()

    assert (await cancel_after(cancel_at, partial(rt.retry, rt.FixedDelay(2), f))).cancelled
    assert log == [0]


@pytest.mark.parametrize("retry", [None, rt.Immediate()])
async def test_break_ends_a_loop_normally(log, retry):
    await run_loop(scripted(log, None, None, rt.BreakFromSpawnLoop()), retry=retry)
    assert len(log) == 3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"retry": rt.Immediate(), "max_retry": 0},
        {"retry": rt.Immediate(), "fatal_error": lambda error: True},
    ],
)
async def test_error_in_a_loop_fails_the_group(log, options):
    with pytest.raises(Boom):
        await run_loop(scripted(log, None, Boom(), rt.BreakFromSpawnLoop()), **options)
    assert len(log) == 2


async def test_successful_round_resets_a_loops_backoff(log):
    f = scripted(log, Boom(), Boom(), None, Boom(), rt.BreakFromSpawnLoop())
    await run_loop(f, retry=rt.ExponentialDelay(1, 2, 60))
    assert log == [0, 1, 3, 3, 4]


@pytest.mark.parametrize("outcome", [None, Boom()])
async def test_loop_that_never_suspends_lets_other_tasks_run(log, outcome):
    f = scripted(log, *[outcome] * 100, rt.BreakFromSpawnLoop())
    assert (await cancel_after(0, partial(run_loop, f, retry=rt.Immediate()))).cancelled
    assert len(log) < 10
