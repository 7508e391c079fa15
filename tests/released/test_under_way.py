"""Work that 0.2.0 left half done is finished by today's code, with nothing done twice."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from django.core.management import call_command

from django_moul import emit
from django_moul.models import Job
from tests.events import happened, record
from tests.mail.conftest import BACKEND, smtp  # noqa: F401

RESULTS = {
    "sleeper": ["first before", "second before", "last after"],
    "async_sleeper": "19.80",
    "no_timeout": ["first before", ["refused", 1], "last after"],
    "far_timeout": ["first before", ["shipped", 2], "last after"],
    "past_timeout": ["first before", None, "last after"],
    "answered": ["first before", ["approved", {"by": 7}], "last after"],
    "inbox": ["a", "b", "c"],
    "one_child": ["first before", 10, 20, "last after"],
    "many_children": ["first before", [30, 40], "last after"],
    "retrying": ["first before", "last after"],
    "passed_on": "2.20 on 31 Jan",
    "passed_on_many": "3.30",
    "by_position": [2, "2.20 on 31 Jan"],
    "mixed": [1, "2.20 on 31 Jan"],
    "by_keyword": [0, "2.20 on 31 Jan"],
    "counted_many": [3, "3.30"],
    "supplied": "2.20 EUR",
    "looked_up": "customer 17 owes 2.20",
}
STEPS_LEFT = ["child 2", "child 3", *["last"] * 8]


def upgrade_and_finish():
    call_command("migrate")
    record("upgraded")
    emit("refused", 1)
    emit("shipped", 2)
    emit("letter", "c")
    call_command("moul_worker", "--burst")
    record(
        "finished",
        results={job.id: job.result for job in Job.objects.filter(id__in=list(RESULTS))},
        unfinished=[
            [job.id, job.state, job.errors] for job in Job.objects.exclude(state="completed")
        ],
    )


@pytest.mark.on("sqlite")
def test_flows_decorated_workers_and_mail_go_on_where_they_stopped(site, smtp, tmp_path):  # noqa: F811
    with closing(sqlite3.connect(tmp_path / "old")) as connection:
        connection.executescript(Path(__file__).with_name("0.2.0-under-way.sql").read_text())
    server = {"host": "127.0.0.1", "port": smtp.port}
    process = site.call(
        upgrade_and_finish,
        DATABASES={"default": site.database | {"NAME": str(tmp_path / "old")}},
        MOUL={"IMPORTS": ["tests.released.under_way"], "KEEP_COMPLETED": 3e9, "KEEP_EVENTS": 3e9},
        MAILERS={"default": {"BACKEND": BACKEND, "OPTIONS": server}},
    )
    assert process.wait(100) == 0
    (finished,) = happened("finished")
    assert finished.unfinished == []
    assert finished.results == RESULTS
    assert sorted(effect.step for effect in happened("effect")) == STEPS_LEFT

    assert sorted(smtp.recipients) == [
        ["later@example.com"],
        ["plain@example.com"],
        ["stamped@example.com"],
        ["zoe@example.com", "cc@example.com", "hidden@example.com"],
    ]
    received = {message["Subject"]: message for message in smtp.messages}
    assert received["Plain"].get_content().strip() == "Hello"
    assert received["Stamped"]["X-Stamp"] == "by a subclass"
    rich = received["Grüße"]
    assert rich["List-Unsubscribe"] == "<https://example.com/stop>"
    assert rich.get_body(["plain"]).get_content().splitlines() == ["Grüße", ".", "Ann"]
    assert rich.get_body(["html"]).get_content().strip() == "<p>Grüße</p>"
    file, logo = rich.iter_attachments()
    assert (file.get_filename(), file.get_content()) == ("données.bin", bytes(range(256)))
    assert (logo["Content-ID"], logo.get_content()) == ("<logo>", b"\x89PNG\r\n")
