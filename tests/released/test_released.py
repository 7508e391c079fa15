"""Each .sql file here is a dump of a SQLite database made by a release. None is ever edited."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from django.core.management import call_command

from django_moul import resume
from django_moul.models import Job, State
from tests.events import happened, record

# The state, result and number of errors that each job ends with. Unnamed jobs go by their worker.
ENDINGS = {
    "0.1.0": {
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
    },
    "0.2.0": {
        "completed": ["completed", "noted", 0],
        "sleep": ["completed", "rested", 0],
        "event": ["completed", 5, 0],
        "timeout": ["completed", "timed out", 0],
        "parent": ["completed", [1, 2], 0],
        "released.limited": ["completed", 2, 0],
        "retryable": ["completed", [], 1],
        "discarded": ["completed", [], 1],
        "executing": ["completed", "from the first attempt", 1],
        "batched": ["completed", 1, 0],
        "dependant": ["completed", ["noted", "rested"], 0],
        "fair": ["completed", 3, 0],
        "released.total": ["completed", "3.30 on 31 Jan", 0],
        "released.debounced": ["completed", "x" * 20_000, 0],
        "released.batched": ["completed", 7, 0],  # From the stored schedule.
        "django_moul.mail.send": ["completed", None, 0],
        "paused": ["completed", [], 0],
    },
}
IMPORTS = ["tests.released.workers", "tests.released.flows"]
KEEP_ALL = {"KEEP_COMPLETED": 3e9, "KEEP_EVENTS": 3e9}


def upgrade_and_finish():
    call_command("migrate")
    record("opened", states=sorted({job.state for job in Job.objects.all()}))
    Job.objects.retry()
    resume("paused")
    call_command("moul_worker", "--burst")
    endings = {}
    for job in Job.objects.order_by("sequence"):
        name = job.worker if job.id.startswith(("job_", "mail_")) else job.id
        endings[name] = [job.state, job.result, len(job.errors)]
    record("finished", jobs=endings)


@pytest.mark.on("sqlite")
@pytest.mark.parametrize("release", ENDINGS)
def test_a_released_database_opens_and_runs_to_completion(site, tmp_path, release):
    with closing(sqlite3.connect(tmp_path / "old")) as connection:
        connection.executescript(Path(__file__).with_name(f"{release}.sql").read_text())
    mail = {"MAIL_BACKEND": "django.core.mail.backends.console.EmailBackend"}
    process = site.call(
        upgrade_and_finish,
        DATABASES={"default": site.database | {"NAME": str(tmp_path / "old")}},
        MOUL={"IMPORTS": IMPORTS, "LEASE": 3} | KEEP_ALL | mail,
    )
    assert process.wait(60) == 0
    assert happened("opened", states=sorted(State.values))
    assert happened("finished")[0].jobs == ENDINGS[release]
