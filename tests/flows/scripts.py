"""Jobs whose body is a function that the test supplies."""

from django_moul import current_job, worker
from django_moul.testing import drain

bodies = {}


@worker(max_attempts=1)
def scripted(name: str):
    return bodies[name](current_job())


@worker(max_attempts=1)
async def ascripted(name: str):
    return await bodies[name](current_job())


def prepare(body, handler=scripted, **options):
    name = str(id(body))
    bodies[name] = body
    return handler.using(**options).prepare(name)


def start(body, handler=scripted, **options):
    """Enqueue a job with this body, and run it as far as it can go."""
    name = str(id(body))
    bodies[name] = body
    job = handler.using(**options).enqueue(name)
    drain()
    job.refresh_from_db()
    return job


def deploy(job, body):
    """Change the code of a job that has started."""
    bodies[job.args["name"]] = body


def fresh(job):
    job.refresh_from_db()
    return job
