"""Real IO, cancelled inside a group, leaves nothing open."""

import asyncio
import os
import signal
import sys
import threading
from contextlib import asynccontextmanager

import httpx
import psutil
import pytest

from django_moul import runtime as rt

REAL_TIME = True

graces = pytest.mark.parametrize("grace", [0, 60])


async def cancel_when(ready, f, *, grace=0, then=None):
    async def body(group):
        task = group.spawn(f)
        await ready()
        task.cancel(grace=grace)
        if then:
            await then()
        with pytest.raises(rt.WaitedTaskAlreadyCancelled):
            await task.wait()

    await rt.with_task_group(body)


def open_sockets():
    return {connection.fd for connection in psutil.Process().net_connections("tcp")}


@asynccontextmanager
async def silent_server():
    """Yields a port and a queue of events. It reads from clients, and never answers."""
    events = rt.Queue()

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        await events.put("request")
        await reader.read()
        writer.close()
        await writer.wait_closed()
        await events.put("hung up")

    before = open_sockets()
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1], events
    assert open_sockets() <= before


@graces
async def test_cancelled_socket_read_closes_its_connection(grace):
    async def read():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(b"hello\r\n\r\n")
            await reader.read()
        finally:
            writer.close()
            await writer.wait_closed()

    async with silent_server() as (port, events):
        await cancel_when(events.get, read, grace=grace)
        assert await events.get() == "hung up"


@graces
async def test_cancelled_httpx_request_closes_its_connection_and_frees_the_pool(grace):
    client = httpx.AsyncClient(
        limits=httpx.Limits(max_connections=1), timeout=None, trust_env=False
    )
    async with silent_server() as (port, events), client:
        for _ in range(2):
            url = f"http://127.0.0.1:{port}/"
            await cancel_when(events.get, lambda url=url: client.get(url), grace=grace)
            assert await events.get() == "hung up"


async def test_cancelled_subprocess_is_killed_and_reaped(log):
    started = asyncio.Event()

    async def run_process():
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", "input()", stdin=asyncio.subprocess.PIPE
        )
        log.append(process)
        try:
            started.set()
            await process.wait()
        finally:
            process.kill()
            await rt.protect_from_cancel(process.wait)

    await cancel_when(started.wait, run_process)
    [process] = log
    assert process.returncode == -signal.SIGKILL
    assert process.stdin.is_closing()
    with pytest.raises(ChildProcessError):
        os.waitpid(process.pid, os.WNOHANG)


async def test_protected_file_write_in_a_thread_ends_before_its_task(loop, log, tmp_path):
    path, started, resume = tmp_path / "report", asyncio.Event(), threading.Event()

    def write():
        with path.open("w") as file:
            file.write("first half, ")
            loop.call_soon_threadsafe(started.set)
            resume.wait()
            file.write("second half")
        log.append("closed")

    async def writer():
        try:
            await rt.protect_from_cancel(lambda: asyncio.to_thread(write))
            await rt.pause()
        finally:
            log.append("task ended")

    async def let_the_thread_finish():
        for _ in range(10):
            await rt.pause()
        resume.set()

    await cancel_when(started.wait, writer, then=let_the_thread_finish)
    assert log == ["closed", "task ended"]
    assert path.read_text() == "first half, second half"
