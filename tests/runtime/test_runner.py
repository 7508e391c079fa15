import asyncio
import signal
import sys
import threading
import time
from functools import partial

import pytest
from asgiref.sync import async_to_sync

from django_moul import runtime as rt

from .actors import Boom, after, sleeper, together

REAL_TIME = True


@pytest.fixture(params=["own loop", "idle loop", "running loop"])
def host(request, loop):
    """Each kind of loop that `run` can use."""
    thread = threading.Thread(target=loop.run_forever)
    if request.param == "running loop":
        thread.start()
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
    rt.set_external_event_loop(None if request.param == "own loop" else loop)
    yield request.param
    rt.set_external_event_loop(None)
    if request.param == "running loop":
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


def test_run_uses_the_external_loop_if_one_is_set(host, loop):
    async def main():
        return asyncio.get_running_loop()

    assert (rt.run(main) is loop) == (host != "own loop")


@pytest.mark.parametrize("kind", [Boom, SystemExit])
def test_run_raises_mains_error_and_can_be_called_again(host, kind):
    with pytest.raises(kind):
        rt.run(after(0, kind()))
    assert rt.run(after(0, "value")) == "value"


@pytest.mark.parametrize("host", ["own loop", "idle loop"], indirect=True)
def test_ctrl_c_cancels_main_and_waits_for_its_cleanup(host, log):
    async def interrupt():
        signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            rt.run(partial(together, sleeper(log), interrupt))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert len(log) == 1


async def test_run_refuses_to_block_a_running_loop():
    with pytest.raises(RuntimeError, match="Await the function"):
        rt.run(rt.pause)


@pytest.mark.parametrize("call", [lambda f: asyncio.run(f()), lambda f: async_to_sync(f)()])
def test_groups_work_without_run(log, call):
    async def main():
        return await rt.any([sleeper(log), after(0, "value")])

    assert call(main) == "value"
    assert len(log) == 1


def test_now_and_platform_describe_this_machine():
    assert time.time() <= rt.now() <= time.time()
    assert rt.platform == sys.platform
