"""The demanding site, with a web process and a real worker of two nodes."""

import json
from itertools import pairwise
from urllib.parse import parse_qs

import pytest
from django.db import connection

from tests import sentry
from tests.events import happened, record, until
from tests.mail.conftest import api  # noqa: F401

HAS_TENANTS = connection.vendor == "postgresql"


@pytest.fixture
def database(site, tmp_path):
    """An empty database, since the site has its own apps."""
    if connection.vendor == "sqlite":
        yield site.database | {"NAME": str(tmp_path / "demanding.sqlite3")}
        return
    name = f"{site.database['NAME']}_demanding"
    with connection.cursor() as cursor:
        cursor.execute(f"CREATE DATABASE {name}")
        if HAS_TENANTS:
            cursor.execute(
                f"ALTER DATABASE {name} SET default_transaction_isolation = 'repeatable read'"
            )
    yield site.database | {"NAME": name}
    site.close()
    with connection.cursor() as cursor:
        cursor.execute(f"DROP DATABASE {name}" + (" WITH (FORCE)" if HAS_TENANTS else ""))


@pytest.mark.parametrize(
    "sentry_major", [pytest.param(2, marks=[pytest.mark.slow, pytest.mark.on("sqlite")]), 3]
)
def test_the_life_cycle_of_a_demanding_site(site, database, api, sentry_major):  # noqa: F811
    env = sentry.environment(sentry_major) | {"DJANGO_SETTINGS_MODULE": "tests.demanding.settings"}
    anymail = {f"MAILGUN_{name.upper()}": value for name, value in api.options.items()}
    given = {"env": env, "DATABASES": {"default": database}, "ANYMAIL": anymail}
    visit = "import django; django.setup(); from tests.demanding import visitor; visitor.main()"
    visitor = site.python("-c", visit, **given)

    def wait_for(name, count=1):
        until(lambda: len(happened(name)) >= count or visitor.poll() is not None, 60)
        assert len(happened(name)) >= count, visitor.output

    wait_for("set up")
    worker = site.worker("--processes", 2, **given)
    wait_for("lingering", 2)
    worker.terminate()
    record("told to stop")
    assert worker.wait(60) == 0
    record("stopped")
    wait_for("report")
    assert visitor.wait(60) == 0

    (report,) = happened("report")
    check_results(report)
    assert "notes" in report.audited and "django_moul" not in report.audited
    check_mail(api.received)
    check_sentry(report)
    check_that_stopping_lost_nothing(report)


def check_results(report):
    # Each customer made four jobs and six more to reindex. A failed view's jobs were rolled back.
    assert len(report.rows) == 2 * (4 + 6) + 2
    texts = {"acme": "acme 1", "globex": "globex 1" if HAS_TENANTS else "globex 2"}
    for customer, july in ("acme", "Juli"), ("globex", "juillet"):
        rows = {name: report.rows[job_id] for name, job_id in report.jobs[customer].items()}
        assert rows["published"] == ["completed", 2, None]
        assert rows["announced"] == ["completed", 1, [texts[customer], "/shop/notes/", july]]
        visible = [texts[customer]] if HAS_TENANTS else list(texts.values())
        # Its first attempt failed, but attempts count afresh after a page of `each`.
        assert rows["reviewed"] == ["completed", 1, ["the editor", *visible]]
        # The ORM's log handler wrote each failure to the customer's own schema.
        logged = [job_id for job_id, message in report.logs[customer] if "failed on" in message]
        assert logged.count(report.jobs[customer]["published"]) == 1
        assert logged.count(report.jobs[customer]["reviewed"]) == 1
    runs = sorted(happened("reindexed"), key=lambda run: run.started)
    assert len(runs) == 12
    assert all(earlier.at < later.started for earlier, later in pairwise(runs))


def check_mail(received):
    forms = [parse_qs(body.decode()) for _, _, body in received]
    assert sorted(form["subject"] for form in forms) == [["Juli"], ["juillet"]]
    for form in forms:
        variables = json.loads(form["recipient-variables"][0])
        assert list(variables) == form["to"] == ["ann@example.com", "bob@example.com"]
        customer = "acme" if form["subject"] == ["Juli"] else "globex"
        assert variables["ann@example.com"]["note"].startswith(customer)


def check_sentry(report):
    for customer, jobs in report.jobs.items():
        (published,) = sentry.events(jobs["published"])
        assert published["user"]["id"].startswith(f"the author of {customer}")
        (reviewed,) = sentry.events(jobs["reviewed"])
        assert not reviewed.get("user")
        (sent,) = sentry.spans("queue.publish", jobs["published"])
        assert sent.trace in {span.trace for span in sentry.spans("http.server")}
        attempts = sentry.spans("queue.process", jobs["published"])
        assert [span.trace for span in attempts] == [sent.trace] * 2


def check_that_stopping_lost_nothing(report):
    lingering, alingering = report.jobs["acme"]["lingering"], report.jobs["acme"]["alingering"]
    assert (report.rows[lingering][0], report.rows[alingering][0]) == ("completed", "discarded")
    for job_id, count in (lingering, 3), (alingering, 2):
        stored = [message for about, message in report.logs["acme"] if about == job_id]
        assert len(stored) == count
        assert len(happened("listened", about=job_id)) == count
    assert len(sentry.events(alingering)) == 1
    nodes = {event.pid for event in happened("lingering") + happened("reindexed")}
    assert nodes <= {event.pid for event in happened("exited")}
