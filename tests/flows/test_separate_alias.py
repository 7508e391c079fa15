"""Flows whose journal is in another database than the writes of their steps."""

import pytest
from django.db import connections, transaction

from django_moul import current_job, worker
from django_moul.testing import drain
from tests.app.models import Counter
from tests.app.workers import echo
from tests.events import happened, record


@worker(backoff=lambda attempt: 0)
def invoice():
    job = current_job()
    with transaction.atomic():
        job.step("write", lambda: Counter.objects.create(name=f"attempt {job.attempt}").pk)
        job.enqueue("mail", echo.prepare(job.attempt))
        if job.attempt == 1:
            raise ConnectionError
    job.sleep("nap", 1)


def run_an_invoice():
    with connections["default"].schema_editor() as editor:
        editor.create_model(Counter)
    job = invoice.enqueue()
    drain(raise_errors=False, advance=2)
    job.refresh_from_db()
    record("ended", state=job.state, rows=list(Counter.objects.values_list("name", flat=True)))


@pytest.mark.on("sqlite")
def test_a_step_is_rolled_back_with_its_writes(site, tmp_path):
    own = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "site")}
    databases = {"default": own, "jobs": site.database}
    assert site.call(run_an_invoice, DATABASES=databases, MOUL={"DATABASE": "jobs"}).wait(30) == 0
    assert happened("ended", state="completed", rows=["attempt 2"])
    assert [event.value for event in happened("ran")] == [2]
