"""Makes the dump for a new release, with one job for each way in which a job can be stored.

python -m tests.released.make_dump > tests/released/VERSION.sql
"""

import json
import os
import tempfile
from datetime import date, timedelta
from decimal import Decimal

import django
from django.core.mail import EmailMessage
from django.core.management import call_command
from django.db import connection
from freezegun import freeze_time

# Whoever opens the dump should find every deadline passed.
MADE_AT = "2026-01-01 09:00:00.5"


def fill():
    # Django has to be set up before these can be imported.
    from django_moul import emit, pause
    from django_moul.mail import EmailBackend
    from django_moul.testing import drain
    from tests import by_hand
    from tests.internals import Ending, database, steps
    from tests.released import flows, workers

    flows.logged.using(id="completed").enqueue()
    flows.sleeper.using(id="sleep").enqueue()
    flows.listener.using(id="event").enqueue("paid")
    flows.listener.using(id="timeout").enqueue("never")
    flows.parent.using(id="parent").enqueue()
    drain()

    for job_id, ending in ("retryable", Ending.FAILED), ("discarded", Ending.DISCARDED):
        workers.follower.using(id=job_id).enqueue()
        by_hand.end(*by_hand.claim(), ending, delay=60)
    workers.stepped.using(id="executing").enqueue()
    (claim,) = by_hand.claim()
    steps.record(database(), steps.NewStep(claim, "first", '"from the first attempt"'))
    flows.batched.using(id="batched").enqueue(1)
    by_hand.claim()

    emit("paid", 5, id="payment-1")
    workers.follower.using(id="dependant", after=["completed", "sleep"]).enqueue()
    workers.limited.using(id="fair", fair="acme").enqueue(3)
    workers.total.enqueue([Decimal("1.10"), Decimal("2.20")], date(2026, 1, 31))
    flows.debounced.enqueue(1, "x" * 20_000)  # Long enough to be stored apart.
    flows.batched.schedule("nightly", every=timedelta(days=1), args={"number": 7})
    headers = {"Message-ID": "<1@example.com>"}  # The default has this machine's name in it.
    message = EmailMessage("Welcome", "Hello", to=["someone@example.com"], headers=headers)
    EmailBackend().send_messages([message])
    pause("paused")
    workers.follower.using(id="paused", queue="paused").enqueue()


def main():
    with tempfile.TemporaryDirectory() as folder:
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{folder}/db"}
        os.environ["TEST_SETTINGS"] = json.dumps({"DATABASES": {"default": database}})
        os.environ["DJANGO_SETTINGS_MODULE"] = "tests.released.settings"
        django.setup()
        with freeze_time(MADE_AT):
            call_command("migrate", verbosity=0)
            fill()
        print(*connection.connection.iterdump(), sep="\n")


if __name__ == "__main__":
    main()
