"""Time `migrate` from each release's tables.

Run `python -m benchmarks.upgrade [--rows 1000000]`; DATABASE_URL names a server to use.
"""

import argparse
import time

from benchmarks.site import empty_database

# isort: split
from django.core.management import call_command
from django.db import connection

from benchmarks.interfaces import fill
from django_moul.models import Job, Step

MIGRATIONS = {"0.1.0": "0001", "0.2.0": "0002"}
STEP_FOR_EACH_DEAD_JOB = """INSERT INTO moul_step (job_id, name, value, finished_at)
    SELECT id, 'charge', '17', inserted_at FROM moul_job WHERE state = 'discarded'"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    for release, migration in MIGRATIONS.items():
        with empty_database():
            fill(rows, migration)
            connection.cursor().execute(STEP_FOR_EACH_DEAD_JOB)
            began = time.monotonic()
            call_command("migrate", verbosity=0)
            seconds = time.monotonic() - began
            assert (Job.objects.count(), Step.objects.count()) == (rows, rows // 10)
        print(f"{connection.display_name}, {rows:,} jobs from {release}: {seconds:.1f} s")


if __name__ == "__main__":
    main()
