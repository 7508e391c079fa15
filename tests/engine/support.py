import sqlite3
import time
from contextlib import closing, contextmanager

from django.db import connection
from django.db.models import F

from django_moul import worker
from django_moul.models import Job, Node
from tests.app.models import Counter
from tests.events import record, until

SHORT_LEASE = {"LEASE": 2}


@worker
def count(name: str = "n"):
    record("counting")
    Counter.objects.filter(name=name).update(value=F("value") + 1)


@worker
async def acount(name: str = "n"):
    record("counting")
    await Counter.objects.filter(name=name).aupdate(value=F("value") + 1)


def all_complete(timeout=60):
    until(lambda: not Job.objects.exclude(state="completed").exists(), timeout)


def exceptions(job):
    return [error["exception"].rpartition(".")[2] for error in job.errors]


def outlast_leases():
    """Wait until the nodes have renewed for the whole length of the leases that they hold now."""
    ends = max(Node.objects.values_list("lease_ends", flat=True))
    until(lambda: time.time() > ends and not Node.objects.filter(lease_ends__lte=ends).exists())


@contextmanager
def write_lock():
    """On SQLite, keep every other writer out."""
    if connection.vendor != "sqlite":
        yield
        return
    with closing(sqlite3.connect(connection.settings_dict["NAME"], timeout=30)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield
