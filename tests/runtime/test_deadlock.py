import inspect
from functools import partial

import pytest

from django_moul import runtime as rt

from .actors import Boom, after, cancel_after, together


@pytest.fixture(autouse=True)
def watched(loop, log):
    rt.set_external_event_loop(loop)
    rt.set_deadlock_handler(log.append)
    yield
    rt.set_external_event_loop(None)
    rt.set_deadlock_handler(None)


def here():
    return rt.SourceLoc(__file__, inspect.currentframe().f_back.f_lineno)


def test_handler_gets_the_spawn_sites_and_its_error_ends_the_run(log):
    def handler(sites):
        raise Boom(sites)

    async def body(group):
        first, site = group.spawn(lambda: second.wait()), here()
        second, other_site = group.spawn(first.wait), here()
        log.extend([site, other_site])

    rt.set_deadlock_handler(handler)
    with pytest.raises(Boom) as caught:
        rt.run(partial(rt.with_task_group, body))
    [sites] = caught.value.args
    assert len(log) == 2
    assert set(log) <= set(sites)
    assert {site.filename for site in sites} == {__file__}


def test_standstill_is_reported_once_and_the_run_goes_on(loop, log):
    queue = rt.Queue()
    loop.call_later(5, queue.try_put, "item")
    assert rt.run(queue.get) == "item"
    assert len(log) == 1


async def stuck_in_its_grace():
    async def child():
        await rt.handle_cancellation(rt.Cond().wait)
        await rt.Cond().wait()

    await cancel_after(0, child, grace=5)


@pytest.mark.parametrize(
    "main",
    [
        partial(together, after(5)),
        lambda: rt.Timer(5).wait(),
        lambda: rt.with_timeout_opt(5, rt.Cond().wait),
        stuck_in_its_grace,
    ],
)
def test_wait_that_time_will_end_is_no_deadlock(loop, log, main):
    rt.run(main)
    assert (log, loop.time()) == ([], 5)
