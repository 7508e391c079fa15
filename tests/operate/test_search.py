"""One search, through each of the interfaces that offer it."""

import json
import smtplib
import socket
from io import StringIO

import psycopg
import pytest
import requests
from aiosmtpd.controller import Controller
from django.conf import settings
from django.core.management import CommandError, call_command
from django.test import Client

from django_moul import enqueue_many, worker
from django_moul.exceptions import InvalidJob
from django_moul.models import Job
from django_moul.testing import drain
from tests.admin.jobs import bury
from tests.admin.pages import JOBS, listed, url_of
from tests.app.workers import echo, fail
from tests.internals import browse

pytestmark = pytest.mark.django_db


@worker
def take(**arguments): ...


def over_rest(**parameters):
    client = Client(headers={"X-Admin-Key": settings.MOUL["ADMIN_KEY"]})
    return client.get("/api/moul/default/records", parameters).json()


def in_a_terminal(*words):
    call_command("moul_worker", "list", *words, stdout=(out := StringIO()), stderr=StringIO())
    return out.getvalue()


FOUND = {
    "ANN@example.com": "ann",
    "<ann@example.com>; mailto:ann@example.com": "ann",
    "order=17, tag:import, ann@example.com,": "ann",
    '"ann@example.com,"': "",
    "order=17": "text ann",
    "Order = 17 to=ann@example.com": "ann",
    "order=1": "",
    "170": "bob",
    "customer.plan=PRO": "bob",
    "plan=pro": "",
    "items.sku=b-2 items.0.sku=a-1": "bob",
    "gift=true": "bob",
    "tag:import": "ann",
    "TAG:Import-2": "bob",
    "O'Brien": "bob",
    '"sam o\'brien"': "bob",
    "\ufeff\u201cO'Brien Sam\u201d": "",
    "ПРИВЕТ straße": "text",
    "İSTANBUL city=İstanbul": "ann",
    "note=100%_sure\\": "text",
    "100_": "",
    "x?y=1": "text",
    "mailbox FULL": "dead",
    "state:Discarded queue:default": "dead",
    "state:failed": "dead",
    "state:retrying": "",
    "worker:FAIL": "dead",
    "worker:ail": "",
    "fail default": "dead",
    "import-2": "bob",
    "amount=9.90 order=170.00": "bob",
    "amount=9.09": "",
    "MÜLLER": "bob",
    "name=MU\u0308LLER": "bob",
    "ann, dead": "dead ann",
    "  ": "dead text bob ann",
}


def test_every_interface_finds_the_same_jobs(admin_client):
    take.using(id="ann", tags=["import"]).enqueue(order=17, to="ann@example.com", city="İstanbul")
    take.using(id="bob", tags=["import-2"]).enqueue(
        order=170,
        customer={"plan": "pro", "name": "Sam O'Brien", "order": 17},
        items=[{"sku": "A-1"}, {"sku": "B-2"}],
        gift=True,
        amount=9.9,
        name="Mu\u0308ller",
    )
    take.using(id="text").enqueue(order="17", note="100%_sure\\", more="привет Straße /x?y=1")
    fail.using(id="dead", max_attempts=1).enqueue("Mailbox full")
    drain(raise_errors=False)
    Job.objects.filter(pk="dead").update(args={})
    for text, ids in FOUND.items():
        assert [job.id for job in Job.objects.search(text)] == ids.split(), text
        assert listed(admin_client.get(JOBS, {"q": text})) == ids.split(), text
        assert [job["id"] for job in over_rest(q=text)["items"]] == ids.split(), text
        assert [job["id"] for job in json.loads(in_a_terminal(text, "--json"))] == ids.split(), text


@worker(max_attempts=1)
def call(library: str, port: int):
    if library == "requests":
        with requests.Session() as session:
            session.trust_env = False  # A proxy would answer in place of the closed port.
            session.get(f"https://127.0.0.1:{port}/v1/charges?limit=3&expand={'customer,' * 20}")
    elif library == "smtplib":
        with smtplib.SMTP("127.0.0.1", port) as smtp:
            smtp.sendmail("shop@example.com", [f"ann{port}@example.com"], "Hello")
    else:
        psycopg.connect(host="127.0.0.1", port=port, user="shop", dbname="shop")


class FullMailboxes:
    async def handle_RCPT(self, server, session, envelope, address, options):
        return f'552 5.2.2 <{address}>: "Mailbox full", quota=100 state: over'


@pytest.fixture
def closed_ports():
    """Bound but not listening, so that nothing else can take them."""
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        yield first.getsockname()[1], second.getsockname()[1]


@pytest.fixture
def mail_ports():
    servers = []
    for _ in range(2):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        servers.append(Controller(FullMailboxes(), hostname="127.0.0.1", port=port))
        servers[-1].start()
    yield [server.port for server in servers]
    for server in servers:
        server.stop()


@pytest.mark.parametrize("library", ["requests", "smtplib", "psycopg"])
def test_a_real_error_is_found_however_much_of_it_is_pasted(admin_client, request, library):
    ports = request.getfixturevalue("mail_ports" if library == "smtplib" else "closed_ports")
    job, alike = (call.enqueue(library, port) for port in ports)
    take.enqueue()
    drain(raise_errors=False)
    job.refresh_from_db()
    page = admin_client.get(url_of(job))
    (error,) = [event["error"] for event in page.context["timeline"] if event["error"]]
    message = error["message"]
    assert str(ports[0]) in message and (len(message) > 255 or library != "requests")

    for text in job.error, message, f"{error['exception']}: {message}":
        assert listed(admin_client.get(JOBS, {"q": text})) == [job.id], text
    for text in job.cause, job.raised_in:
        assert list(Job.objects.search(text)) == [alike, job], text
    words = message.split()
    runs = [words[start : start + size] for size in (2, 5, 12) for start in range(len(words) - 1)]
    lines = [line for line in error["traceback"].splitlines() if 'File "' in line]
    for text in [*map(" ".join, runs), *lines[:3], error["traceback"][:3000]]:
        assert job in Job.objects.search(text), text


def test_a_name_and_value_in_an_error_must_be_whole():
    (job,) = bury("HTTPSConnectionPool(host='api.example.com', port=443): Read timed out.")
    assert list(Job.objects.search("port=443")) == [job]
    assert not Job.objects.search("port=44") and not Job.objects.search("ort=443")


def test_arguments_and_results_are_found_as_the_pages_show_them(admin_client):
    values = ["long " * 30, 'say "hi"\n', "C:\\temp", [1, {"a": None}], {"token": "hunter2"}, 2.0]
    jobs = [echo.enqueue(value) for value in [*values, dict.fromkeys("abcdefgh", "x")]]
    drain()
    rows = admin_client.get(JOBS).context["found"].rows
    for job, row in zip(jobs, reversed(rows), strict=True):
        in_the_list = " ".join(f"{name}={value}" for name, value in row["args"])
        assert list(Job.objects.search(in_the_list)) == [job], in_the_list
        for text in admin_client.get(url_of(job)).context["data"].values():
            assert job in Job.objects.search(text), text


def test_a_search_is_a_queryset_like_any_other():
    kept, _ = take.using(queue="mail").enqueue(order=17), take.enqueue(order=17)
    assert Job.objects.filter(queue="default").search("order=17").cancel() == 1
    assert Job.objects.search("order=17").filter(state="available").get() == kept


def test_a_number_finds_both_the_job_with_that_id_and_those_with_that_argument():
    jobs = {take.using(id="17").enqueue(), take.enqueue(order=17)}
    assert set(Job.objects.search("17")) == jobs


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ('to="ann', "must close each"),
        ("order=", "needs a name and a value"),
        ("=17", "needs a name and a value"),
        ("tag:", "needs a name and a value"),
        ("customer..plan=pro", "each side of a dot"),
        ("user.password=a", "whose value is masked"),
        ("state:complete", "Did you mean 'completed'"),
        ("a\0", "cannot hold NUL"),
        (" ".join("abcdefghijk"), "may have 10 terms"),
        ("a" * 4001, "may have 4,000 characters"),
        (",", "something to look for"),
        (', ; ""', "something to look for"),
        ("ann state:complete", "Did you mean 'completed'"),
    ],
    ids=range(13),
)
def test_a_search_that_cannot_be_made_says_why(text, why):
    with pytest.raises(InvalidJob, match=why):
        Job.objects.search(text)
    with pytest.raises(CommandError, match=why):
        in_a_terminal(text)
    assert why in over_rest(q=text)["fields"]["q"]


@pytest.mark.parametrize("filters", [{}, {"state": "available"}])
@pytest.mark.parametrize("seconds", [0, 60])
def test_paging_reaches_each_match_once_however_the_search_is_cut(monkeypatch, seconds, filters):
    for name in "FIRST_STRETCH", "LONGEST_STRETCH_OF_TEXT", "MAX_CANDIDATES":
        monkeypatch.setattr(browse, name, 4)
    monkeypatch.setattr(browse, "JOBS_TESTED_AT_ONCE", 3)
    monkeypatch.setattr(browse, "SEARCH_SECONDS", seconds)
    monkeypatch.setattr(browse, "COUNT_SECONDS", seconds)
    names = ["word" if place % 3 and place < 30 else "password" for place in range(40)]
    ids = enqueue_many(take.prepare(**{name: "needle"}) for name in names)
    Job.objects.filter(pk__in=ids[5:20]).update(sequence=1)
    matches = [job.id for job in Job.objects.search("needle")]
    assert len(matches) == 20

    pages = [over_rest(q="needle", perPage=3, **filters)]
    assert pages[0]["complete"] == (pages[0]["totalItems"] == 20) == bool(seconds)
    while pages[-1]["next"]:
        pages.append(over_rest(q="needle", perPage=3, before=pages[-1]["next"], **filters))
    assert [job["id"] for page in pages for job in page["items"]] == matches

    *first, hint = in_a_terminal("needle", "--limit", "7").splitlines()[1:]
    rest = in_a_terminal("needle", *hint.split()[-2:]).splitlines()[1:]
    assert [line.split()[0] for line in first + rest] == matches
