"""Jobs in the states that the pages show."""

from django_moul import worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.app.workers import fail
from tests.events import happened


@worker
def flaky(message: str = "no route"):
    if not happened("fixed"):
        raise ConnectionError(message)


def bury(*messages, queue=None, of=fail):
    jobs = [of.using(max_attempts=1, queue=queue).enqueue(message) for message in messages]
    drain(raise_errors=False)
    return jobs


def states(*jobs):
    found = dict(Job.objects.values_list("id", "state"))
    return [found.get(job.id) for job in jobs]
