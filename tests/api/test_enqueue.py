import json
import sys
import tracemalloc
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import TypedDict
from uuid import UUID

import pydantic
import pytest
from asgiref.sync import async_to_sync
from django.test import AsyncClient

from django_moul import current_job, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.api.conftest import KEY
from tests.app.workers import echo

MIB = 2**20
ECHO = {"worker": echo.name}


@worker
def invoice(day: date, amount: Decimal):
    current_job().progress(1, 2, "half")
    return [type(day).__name__, str(amount)]


def post(api, body, **extra):
    return api("POST", "q/records", body, **extra)


def with_value(text):
    return f'{{"worker": "{echo.name}", "args": {{"value": {text}}}}}'


def test_the_path_overrides_the_workers_queue_and_the_mail_is_sent(api, mailoutbox):
    args = {"to": "user@example.com", "template": "welcome_email", "userId": "usr_9921"}
    body = {"worker": "SendEmailNotification", "priority": 1, "max_attempts": 10.0, "args": args}
    response = api("POST", "tasks_queue/records", body)
    job = response.json()
    assert response.status_code == 201
    assert job.items() >= (body | {"queue": "tasks_queue", "state": "available"}).items()
    assert api("GET", f"tasks_queue/records/{job['id']}/").json() == job
    drain()
    assert mailoutbox[0].to == ["user@example.com"]


def test_key_order_and_numbers_survive(api):
    value = '{"z":1.0,"a":123456789012345678901234567890,"m":1e100,"é":[0.1,-0.0]}'
    single, bulk = post(api, with_value(value)), post(api, f"[{with_value(value)}]")
    for response in single, bulk, api("GET", "q/records"):
        assert value in response.content.decode()


def test_typed_arguments_arrive_typed_and_progress_shows(api):
    body = f'{{"worker": "{invoice.name}", "args": {{"day": "2030-01-31", "amount": 19.90}}}}'
    job_id = post(api, body).json()["id"]
    drain()
    job = api("GET", f"q/records/{job_id}").json()
    assert job["result"] == ["date", "19.90"]
    assert job["progress"] == {"done": 1, "total": 2, "message": "half"}


def test_a_workflow_can_be_sent_in_one_array(api):
    clean_up = ECHO | {"after": "first", "when": "finished"}
    jobs = post(api, [ECHO | {"id": "first"}, ECHO | {"after": ["first"]}, clean_up]).json()
    assert [job["state"] for job in jobs] == ["available", "waiting", "waiting"]
    drain()
    assert Job.objects.filter(state="completed").count() == 3


def test_an_array_is_all_or_nothing(api):
    response = post(api, [ECHO, ECHO | {"priority": "high"}])
    assert (response.status_code, [*response.json()["fields"]]) == (400, ["1.priority"])
    assert post(api, [ECHO, ECHO | {"id": "a"}, ECHO | {"id": "a"}]).status_code == 409
    assert not Job.objects.exists()


def test_a_repeated_id_is_a_conflict(api):
    assert [post(api, ECHO | {"id": "order-7"}).status_code for _ in range(2)] == [201, 409]


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"worker": "sendemailnotification"}, "worker", "Did you mean 'SendEmailNotification'"),
        ({"worker": 7}, "worker", "needs worker"),
        ({}, "worker", "needs worker"),
        (ECHO | {"maxAttempts": 3}, "maxAttempts", "Did you mean 'max_attempts'"),
        (ECHO | {"args": {"valeu": 1}}, "args", "Did you mean 'value'"),
        (ECHO | {"args": [1]}, "args", "must be an object"),
        (ECHO | {"args": {"value": "\0"}}, "args", "NUL"),
        ({"worker": invoice.name, "args": {"day": "31/01/30", "amount": 1}}, "args", "'day'"),
        (ECHO | {"queue": "other"}, "queue", "the path says 'q'"),
        (ECHO | {"priority": 1.5}, "priority", "whole number"),
        (ECHO | {"priority": True}, "priority", "whole number"),
        (ECHO | {"priority": 2**31}, "priority", "whole number"),
        (ECHO | {"scheduled_at": "2030-01-31T09:00:00"}, "scheduled_at", "offset"),
        (ECHO | {"scheduled_at": "01/02/2030"}, "scheduled_at", "ISO 8601"),
        (ECHO | {"scheduled_at": 1900000000}, "scheduled_at", "ISO 8601"),
        (ECHO | {"delay": "60"}, "delay", "a number of seconds"),
        (ECHO | {"timeout": -1}, "timeout", "a number of seconds"),
        (ECHO | {"expires": [60]}, "expires", "a number of seconds"),
        (ECHO | {"after": "nobody"}, "after", "nobody"),
        (with_value("1e999"), "args", "out of range"),
        (with_value("NaN"), None, "malformed"),
        (with_value('"\\ud800"'), None, "JSON"),
        (with_value('"é"').encode("latin-1"), None, "UTF-8"),
        ('{"worker": ', None, "truncated"),
        ("", None, "JSON object"),
        ([1], None, "JSON object"),
        ([], None, "1 to 1,000"),
    ],
)
def test_a_bad_job_is_refused_by_name(api, body, field, words):
    response = post(api, body)
    assert response.status_code == 400
    assert words in response.json()["message"]
    assert [*response.json().get("fields", [None])] == [field]
    assert not Job.objects.exists()


def test_a_request_imports_nothing(api):
    assert post(api, {"worker": "tabnanny.check"}).status_code == 400
    assert "tabnanny" not in sys.modules


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_body_may_be_saved_as_windows_saves_it(api, encoding):
    body = (with_value('\r\n"Zoë 山"') + "\r\n").encode(encoding)
    response = post(api, body, content_type="Application/JSON; charset=utf-8")
    assert response.json()["args"] == {"value": "Zoë 山"}


@pytest.mark.parametrize("use_tz", [True, False])
@pytest.mark.parametrize(
    "time",
    ["2099-01-31T09:00:00Z", "2099-01-31 09:00:00.000z", "2099-01-31T10:00+0100", "20990131T09Z"],
)
def test_a_time_means_the_same_however_it_is_spelt(api, settings, time, use_tz):
    settings.USE_TZ = use_tz
    job = post(api, ECHO | {"scheduled_at": time, "expires": time}).json()
    assert (job["state"], job["scheduled_at"]) == ("scheduled", "2099-01-31T09:00:00Z")
    assert Job.objects.get().expires_at.astimezone(UTC) == datetime(2099, 1, 31, 9, tzinfo=UTC)


def test_a_form_is_refused_with_the_header_to_send(api):
    response = post(api, ECHO, content_type="application/x-www-form-urlencoded")
    assert response.status_code == 415
    assert "Content-Type: application/json" in response.json()["message"]


@pytest.mark.parametrize("hosts_limit", [100, None])
def test_the_body_limit_is_ours_whatever_the_hosts_is(api, settings, hosts_limit):
    settings.DATA_UPLOAD_MAX_MEMORY_SIZE = hosts_limit
    assert post(api, json.dumps(ECHO).ljust(10 * MIB)).status_code == 201
    assert post(api, json.dumps(ECHO).ljust(10 * MIB + 1)).status_code == 413


def test_the_argument_limit_is_exact(api):
    room = MIB - len('{"value":""}')
    assert post(api, with_value(f'"{"x" * room}"')).status_code == 201
    assert "1 MiB" in post(api, with_value(f'"{"x" * (room + 1)}"')).json()["message"]


def test_the_nesting_limit_is_exact(api):
    assert post(api, with_value("[" * 64 + "]" * 64)).status_code == 201
    for depth in 65, 500, 1_000_000:
        assert "64 deep" in post(api, with_value("[" * depth + "]" * depth)).json()["message"]


def test_the_array_limit_is_exact_and_order_is_kept(api):
    jobs = [ECHO | {"args": {"value": n}} for n in range(1001)]
    assert "1,000" in post(api, jobs).json()["message"]
    assert [job["args"]["value"] for job in post(api, jobs[:1000]).json()] == [*range(1000)]


def test_it_works_under_asgi(db):
    send = async_to_sync(AsyncClient().post)
    response = send("/api/moul/q/records", ECHO, "application/json", headers={"X-Admin-Key": KEY})
    assert response.json()["id"] == Job.objects.get().id


@dataclass(frozen=True)
class Refund:
    order: int
    dry_run: bool = False


class Flags(TypedDict, total=False):
    dry_run: bool


class Model(pydantic.BaseModel):
    dry_run: bool = pydantic.Field(False, alias="dry")


@worker
def refund(
    one: Refund | None = None,
    many: dict[UUID, list[Refund]] | None = None,
    distinct: frozenset[Refund] | None = None,
    flags: Flags | None = None,
    model: Model | None = None,
    either: Refund | Model | None = None,
    anything=None,
): ...


@pytest.mark.parametrize(
    "args",
    [
        lambda key: {"one": {"order": 1, key: True}},
        lambda key: {"many": {"A" * 32: [{"order": 1}, {"order": 1, key: True}]}},
        lambda key: {"distinct": [{"order": 1}, {"order": 1}, {"order": 2, key: True}]},
        lambda key: {"flags": {key: True}},
        lambda key: {"model": {key: True}},
        lambda key: {"either": {"order": 1, key: True}},
    ],
)
def test_a_field_that_would_be_dropped_is_refused_at_any_depth(api, args):
    response = post(api, {"worker": refund.name, "args": args("dryRun")})
    assert response.status_code == 400
    assert "'dryRun'" in response.json()["message"]
    free = {"anything": {"dryRun": True}, "model": {"dry": True}}
    assert post(api, {"worker": refund.name, "args": free | args("dry_run")}).status_code == 201


@pytest.mark.parametrize(
    "template",
    [
        '{"worker": "tests.app.workers.echo", "args": {"value": [%s{}]}}',
        '{"worker": "tests.app.workers.echo", "tags": [%s{}]}',
    ],
)
def test_a_body_of_millions_of_values_is_refused_before_they_are_built(api, template):
    body = (template % ("{}," * 3 * MIB)).encode()
    tracemalloc.start()
    response = post(api, body)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert response.status_code == 400
    assert peak < 10 * len(body)


def test_escapes_and_indentation_do_not_count_towards_the_argument_limit(api):
    body = json.dumps(ECHO | {"args": {"value": [["é" * 100]] * 5000}}, indent=8)
    assert len(body) > 3 * MIB
    assert post(api, body).status_code == 201


def test_millions_of_tiny_items_are_refused_in_little_memory(api):
    body = b"[" + b"1," * (5 * MIB - 2) + b"1]"
    tracemalloc.start()
    try:
        response = api("POST", "default/records", body)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert response.status_code == 400 and "1 to 1,000 jobs" in response.json()["message"]
    assert peak < 5 * len(body)
