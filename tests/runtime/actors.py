"""Small functions for tests to spawn."""

import asyncio

from django_moul import runtime as rt

FOREVER = 1000


class Boom(Exception):
    pass


def clock():
    return asyncio.get_running_loop().time()


def after(seconds, outcome=None):
    """Sleeps, then raises `outcome` if it is an error, and returns it otherwise."""

    async def actor():
        await rt.sleep(seconds)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    return actor


def sleeper(log, name="cleaned", *, cleanup=0, error=None):
    """Sleeps until cancelled, cleans up for `cleanup` seconds, logs it, and raises any `error`."""

    async def actor():
        try:
            await rt.sleep(FOREVER)
        finally:
            await rt.protect_from_cancel(after(cleanup))
            log.append((name, clock()))
            if error:
                raise error

    return actor


async def together(*functions):
    async def body(group):
        for f in functions:
            group.spawn_bg(f)

    await rt.with_task_group(body)


async def cancel_after(seconds, f, *, grace=0):
    """Runs `f` as a child, cancels it, and returns its handle once it has ended."""
    tasks = []

    async def body(group):
        tasks.append(group.spawn(f))
        await rt.sleep(seconds)
        tasks[0].cancel(grace=grace)

    await rt.with_task_group(body)
    return tasks[0]


def context_chain(error):
    return [] if error is None else [error, *context_chain(error.__context__)]
