import asyncio
import contextvars
import gc
import weakref
from contextlib import suppress
from functools import partial

import pytest

from django_moul import runtime as rt

from .actors import FOREVER, Boom, after, cancel_after, clock, context_chain, sleeper, together


async def test_group_waits_for_every_child():
    async def body(group):
        group.spawn_bg(after(3))
        group.spawn_bg(after(1))
        return "ignored"

    assert await rt.with_task_group(body) is None
    assert clock() == 3


@pytest.mark.parametrize("kind", [Boom, SystemExit, KeyboardInterrupt])
async def test_failure_cancels_siblings_and_comes_out_as_itself(log, kind):
    error = kind()
    with pytest.raises(kind) as caught:
        await together(sleeper(log), after(1, error))
    assert caught.value is error
    assert log == [("cleaned", 1)]


async def test_caught_failure_of_one_nested_group_spares_the_other(log):
    async def nested(outcome, seconds):
        with suppress(Boom):
            await together(after(seconds, outcome), after(2))
        log.append(clock())

    await together(partial(nested, Boom(), 1), partial(nested, None, 3))
    assert log == [1, 3]


async def test_no_wait_child_is_cancelled_and_cleans_up_before_the_group_ends(log):
    async def body(group):
        group.spawn_bg(sleeper(log, cleanup=2), no_wait=True)
        group.spawn_bg(after(1))

    await rt.with_task_group(body)
    assert log == [("cleaned", 3)]


async def test_allowed_failure_shows_only_on_the_handle(log):
    async def body(group):
        log.append(group.spawn(after(1, Boom()), allow_failure=True))
        group.spawn_bg(after(2))

    await rt.with_task_group(body)
    assert clock() == 2
    with pytest.raises(Boom):
        await log[0].wait()


async def test_failing_cleanup_fails_the_group_unless_allowed(log):
    async def body(group, allow_failure):
        group.spawn_bg(sleeper(log, error=Boom()), no_wait=True, allow_failure=allow_failure)

    await rt.with_task_group(partial(body, allow_failure=True))
    with pytest.raises(Boom):
        await rt.with_task_group(partial(body, allow_failure=False))
    assert len(log) == 2


async def test_last_failure_comes_out_with_the_earlier_as_its_context(log):
    first, second = Boom(1), Boom(2)
    try:
        raise KeyError("being handled by the caller")
    except KeyError:
        with pytest.raises(Boom) as caught:
            await together(after(1, first), sleeper(log, error=second))
    assert context_chain(caught.value) == [second, first]


async def test_error_raised_again_by_a_waiter_is_chained_once(log):
    first, second = Boom(1), Boom(2)

    async def body(group):
        task = group.spawn(after(1, first))
        group.spawn_bg(sleeper(log, error=second))
        await rt.protect_from_cancel(after(2))
        await task.wait()

    with pytest.raises(Boom) as caught:
        await rt.with_task_group(body)
    assert context_chain(caught.value) == [second, first]


async def test_child_spawned_into_a_cancelled_group_runs_to_its_first_suspension(log):
    async def late():
        log.append("started")
        await rt.pause()
        log.append("resumed")

    async def body(group):
        await rt.handle_cancellation(after(FOREVER))
        group.spawn_bg(late)

    await cancel_after(1, partial(rt.with_task_group, body))
    assert log == ["started"]


async def test_finished_group_refuses_children_and_defers(log):
    async def body(group):
        log.append(group)

    await rt.with_task_group(body)
    with pytest.raises(RuntimeError, match="Cannot spawn"):
        log[0].spawn_bg(rt.pause)
    with pytest.raises(RuntimeError, match="Cannot add a defer"):
        log[0].add_defer(rt.pause)


async def test_defer_cannot_spawn():
    async def body(group):
        group.add_defer(lambda: group.spawn(rt.pause).wait())

    with pytest.raises(RuntimeError, match="Cannot spawn"):
        await rt.with_task_group(body)


async def test_cancelled_caller_waits_for_its_children(log):
    children = sleeper(log, "a", cleanup=1), sleeper(log, "b", cleanup=2)
    task = await cancel_after(1, partial(together, *children))
    assert task.cancelled
    assert log == [("a", 2), ("b", 3)]


async def test_child_runs_with_the_given_name_and_context(log):
    variable, context = contextvars.ContextVar("variable"), contextvars.Context()

    async def child():
        variable.set(asyncio.current_task().get_name())

    async def body(group):
        group.spawn_bg(child, name="mailer", context=context)

    await rt.with_task_group(body)
    assert context[variable] == "mailer"


async def test_ended_children_are_freed_without_the_garbage_collector(log):
    async def child():
        log.append(weakref.ref(asyncio.current_task()))
        await rt.sleep(2)

    async def body(group):
        log.append(weakref.ref(group.spawn(child)))
        group.spawn(child).cancel(grace=FOREVER)
        await rt.sleep(3)
        assert [reference() for reference in log] == [None] * 3

    gc.disable()
    try:
        await rt.with_task_group(body)
    finally:
        gc.enable()


@pytest.mark.parametrize("outcome", [None, Boom()])
async def test_defers_run_last_first_after_every_child(log, outcome):
    async def note(name):
        log.append(name)

    async def body(group):
        for name in "abc":
            group.add_defer(partial(note, name))
        group.spawn_bg(sleeper(log, cleanup=1), no_wait=True)
        await after(1, outcome)()

    with suppress(Boom):
        await rt.with_task_group(body)
    assert log == [("cleaned", 2), "c", "b", "a"]


async def test_all_defers_run_and_the_last_failure_comes_out():
    first, last = Boom(1), Boom(2)

    async def body(group):
        for outcome in (None, last, first):
            group.add_defer(after(1, outcome))

    with pytest.raises(Boom) as caught:
        await rt.with_task_group(body)
    assert context_chain(caught.value) == [last, first]
    assert clock() == 3


@pytest.mark.parametrize(("cancel_at", "ends_at"), [(1, 6), (3, 7)])
async def test_defer_finishes_though_the_group_is_cancelled(cancel_at, ends_at):
    async def body(group):
        group.add_defer(after(5))
        await rt.sleep(2)

    async def caller():
        await rt.with_task_group(body)
        await rt.pause()

    assert (await cancel_after(cancel_at, caller)).cancelled
    assert clock() == ends_at


async def test_return_immediately_stops_its_caller_and_the_other_children(log):
    async def body(group):
        group.spawn_bg(sleeper(log))
        await rt.sleep(1)
        await group.return_immediately()
        log.append("next line")

    await rt.with_task_group(body)
    assert log == [("cleaned", 1)]


async def test_return_immediately_from_outside_spares_its_caller(log):
    groups = rt.Queue()

    async def body(group):
        await groups.put(group)
        await sleeper(log)()

    async def outsider():
        await (await groups.get()).return_immediately()
        await rt.sleep(1)
        log.append("went on")

    await together(partial(rt.with_task_group, body), outsider)
    assert log == [("cleaned", 0), "went on"]


async def test_return_immediately_does_not_hide_a_failing_cleanup(log):
    async def body(group):
        group.spawn_bg(sleeper(log, error=Boom()))
        await group.return_immediately()

    with pytest.raises(Boom):
        await rt.with_task_group(body)


async def test_return_immediately_does_not_undo_a_failure():
    async def body(group):
        group.spawn_bg(after(1, Boom()))
        await rt.handle_cancellation(after(FOREVER))
        await group.return_immediately()

    with pytest.raises(Boom):
        await rt.with_task_group(body)
