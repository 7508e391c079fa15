"""The worker option `secret`."""

import functools
import json
from io import StringIO

import pytest
from django.core.management import call_command
from django.db import connection, transaction

from django_moul import InvalidJob, current_job, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.events import happened, record
from tests.internals import MASK, base

pytestmark = pytest.mark.django_db

LINK = "https://example.com/reset/" + "Zq8xw3Lk0pTv"


def deliver(to, body):
    record("delivered", to=to, body=body)
    current_job().progress(1, message=f"Sent {body}")


def with_server(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("smtp", *args, **kwargs)

    return wrapper


@worker(secret=["body"])
@with_server
def decorated(server, to, body="nothing"):
    deliver(to, body)


def as_task(to, body):
    deliver(to, body)


def everything_stored():
    tables = [name for name in connection.introspection.table_names() if name.startswith("moul_")]
    rows = []
    with connection.cursor() as cursor:
        for name in tables:
            cursor.execute(f"SELECT * FROM {name}")
            rows += cursor.fetchall()
    return str(rows)


def printed(*arguments):
    call_command("moul_worker", *arguments, "--json", stdout=(out := StringIO()))
    return out.getvalue()


@pytest.mark.parametrize("body", [LINK, LINK * 1000], ids=["short", "long"])
@pytest.mark.parametrize("kind", ["plain", "atomic", "unique", "batch"])
def test_a_secret_is_masked_until_its_job_completes_and_is_then_erased(kind, body):
    options = {kind: True} if kind in ("atomic", "unique") else {}
    send = worker(name=f"send.{kind}", secret=["body"], **options)(deliver)
    if kind == "batch":
        send.batch(size=5)(lambda items: [deliver(**item.args) for item in items])
    jobs = [send.enqueue("ann", body), send.enqueue("bob", body=body)]
    assert [job["args"]["body"] for job in json.loads(printed("list"))] == [MASK, MASK]
    assert not Job.objects.search(LINK[-12:])
    assert LINK in everything_stored()

    drain()
    assert len(happened("delivered", body=body)) == 2
    assert LINK not in everything_stored()
    assert Job.objects.get(pk=jobs[0].id).args == {"to": "ann", "body": MASK}


def test_a_discarded_job_keeps_its_secret_for_a_retry():
    @worker(secret=["body"], max_attempts=1)
    def flaky(to, body):
        deliver(to, body)
        if len(happened("delivered")) == 1:
            raise ValueError(f"Could not send {body}")

    job = flaky.enqueue("ann", LINK)
    drain(raise_errors=False)
    job.refresh_from_db()
    assert job.error == f"ValueError: Could not send {MASK}"
    job.retry()
    drain()
    assert len(happened("delivered", body=LINK)) == 2
    assert LINK not in everything_stored()


def test_a_task_or_a_decorated_function_loses_its_secret_however_it_was_passed(settings):
    settings.TASKS = {"default": {"BACKEND": "django_moul.backend.MoulBackend"}}
    settings.MOUL = settings.MOUL | {"WORKERS": {f"{__name__}.as_task": {"secret": ["body"]}}}
    task = base.task(as_task)
    with transaction.atomic():
        for send in decorated, task:
            send.enqueue("ann", LINK)
            last = send.enqueue("ann", body=LINK)
    assert LINK not in printed("list")
    drain()
    assert len(happened("delivered", to="ann", body=LINK)) == 4
    assert LINK not in everything_stored()
    last = task.get_result(last.id)
    assert (last.args, last.kwargs) == (["ann"], {"body": MASK})


def test_a_schedules_secret_is_masked(admin_client):
    decorated.schedule("daily", cron="0 6 * * *", args={"to": "annabel", "body": LINK})
    pages = ["/admin/django_moul/schedule/", "/api/moul/schedules"]
    for text in printed("schedules"), *(admin_client.get(url).text for url in pages):
        assert "annabel" in text and LINK not in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"secret": ["bdy"]}, "no argument 'bdy' to keep secret.*'body'"),
        ({"secret": "body"}, "must be a list"),
        ({"secret": ["body"], "fair": "{body}"}, "cannot read the secret 'body'"),
    ],
)
def test_a_secret_that_could_not_be_kept_is_refused(options, message):
    with pytest.raises(InvalidJob, match=message):
        worker(name="refused", **options)(deliver)
