"""Runs each async test here on both event loops, and fails it if it leaves anything behind."""

import asyncio
import inspect

import pytest
import uvloop

from .virtual_time import VirtualAsyncioLoop, VirtualUvloop

VIRTUAL_LOOPS = {"asyncio": VirtualAsyncioLoop, "uvloop": VirtualUvloop}
REAL_LOOPS = {"asyncio": asyncio.SelectorEventLoop, "uvloop": uvloop.Loop}


@pytest.fixture(autouse=True, params=["asyncio", "uvloop"])
def loop(request):
    """A loop on virtual time, unless the test's module sets REAL_TIME."""
    loops = REAL_LOOPS if getattr(request.module, "REAL_TIME", False) else VIRTUAL_LOOPS
    loop = loops[request.param]()
    yield loop
    loop.close()


@pytest.fixture
def log():
    return []


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test, fixtures = pyfuncitem.obj, pyfuncitem.funcargs
    if not inspect.iscoroutinefunction(test):
        return None
    loop, unhandled = fixtures["loop"], []
    loop.set_exception_handler(lambda _, context: unhandled.append(context))
    arguments = {name: fixtures[name] for name in inspect.signature(test).parameters}
    if getattr(pyfuncitem.module, "REAL_TIME", False):
        loop.call_later(30, loop.stop)  # uvloop swallows the error that pytest-timeout raises.
    loop.run_until_complete(test(**arguments))
    assert not asyncio.all_tasks(loop)
    assert not unhandled
    return True
