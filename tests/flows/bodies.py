"""Flows with several attempts, whose code a test supplies and can change."""

from django_moul import current_job, worker
from django_moul.testing import drain
from tests.events import happened, record
from tests.flows.scripts import ascripted, bodies, scripted

flow = scripted.using(max_attempts=3)
aflow = ascripted.using(max_attempts=3)


@worker(max_attempts=1)
def effect(name: str, failures: int = 0) -> str:
    """Something that must not happen twice. It fails the first few times."""
    record("effect", what=name)
    if len(happened("effect", what=name)) <= failures:
        raise ConnectionError(name)
    return name


def do(name, failures=0):
    return current_job().step(name, effect.function, name, failures)


async def ado(name, failures=0):
    return await current_job().astep(name, effect.function, name, failures)


def effects():
    return [each.what for each in happened("effect")]


def play(body, handler=flow, advance=1000):
    """Run a new job with this body, through its retries and short waits."""
    bodies[name := str(id(body))] = body
    return go_on(handler.enqueue(name), advance)


def go_on(job, advance=1000):
    drain(raise_errors=False, advance=advance)
    job.refresh_from_db()
    return job


def kinds(job):
    return list(job.steps.order_by("id").values_list("kind", "name"))
