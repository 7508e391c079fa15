"""Each .sql file here is a dump of a SQLite database made by a release. None is ever edited."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from django.core.management import call_command

from django_moul import resume
from django_moul.models import Job, State
from tests.events import happened, record


def upgrade_and_finish():
    call_command("migrate")
    record("opened", states=sorted({job.state for job in Job.objects.all()}))
    Job.objects.retry()
    resume("paused")
    call_command("moul_worker", "--burst")
    jobs = Job.objects.all()
    record("finished", jobs={job.id: [job.state, job.result, len(job.errors)] for job in jobs})


@pytest.mark.on("sqlite")
@pytest.mark.parametrize("dump", sorted(Path(__file__).parent.glob("*.sql")), ids=lambda p: p.stem)
def test_a_released_database_opens_and_runs_to_completion(site, tmp_path, dump):
    with closing(sqlite3.connect(tmp_path / "old")) as connection:
        connection.executescript(dump.read_text())
    process = site.call(
        upgrade_and_finish,
        DATABASES={"default": site.database | {"NAME": str(tmp_path / "old")}},
        MOUL={"IMPORTS": ["tests.released.workers"], "KEEP_COMPLETED": 3e9, "LEASE": 3},
    )
    assert process.wait(60) == 0
    assert happened("opened", states=sorted(State.values))
    assert happened("finished")[0].jobs == {
        "available": ["completed", "3.30 on 31 Jan", 0],
        "scheduled": ["completed", [], 0],
        "executing": ["completed", "from the first attempt", 1],
        "retryable": ["completed", [], 1],
        "completed": ["completed", {"kept": 1.0}, 0],
        "discarded": ["completed", [], 1],
        "dependant": ["completed", [{"kept": 1.0}, "from the first attempt"], 0],
        "limited-1": ["completed", 1, 0],
        "limited-2": ["completed", 2, 0],
        "paused": ["completed", [], 0],
    }
