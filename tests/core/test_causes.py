"""Which failures fall together, tried on errors that the real libraries raise."""

import json
import random
import smtplib
import socket
import string
import uuid
from functools import partial

import pytest
import requests
from django.core.mail import send_mail
from django.db import Error, connection, transaction

from django_moul import worker
from django_moul.testing import drain
from tests.app.models import Counter
from tests.internals import Failure, dead_letters
from tests.mail.conftest import smtp as smtp

chance = random.Random(1)


def letters(count=14):
    return "".join(chance.choices(string.ascii_letters + string.digits, k=count))


def number():
    return chance.randrange(1, 10 ** chance.randrange(1, 6))


def address():
    return f"{letters(6).lower()}@{chance.choice(['example.com', 'mail.example.org'])}"


def an_id():
    return uuid.UUID(int=chance.getrandbits(128))


def raised_by(function, *args):
    with pytest.raises((OSError, ValueError, Error)) as raised:
        function(*args)
    return raised.value


def http_error(status, reason, host="api.example.com"):
    response = requests.Response()
    response.status_code, response.reason = status, reason
    response.url = f"https://{host}/v1/users/{letters(5)}?page={number()}"
    return raised_by(response.raise_for_status)


def api_error(code, indent=None):
    body = {"error": {"code": code, "request": f"req_{letters()}", "order": number()}}
    return RuntimeError(f"The API said: {json.dumps(body, indent=indent)}")


KINDS = [
    lambda: RuntimeError(f"Stripe returned 503 for order {number()}"),
    lambda: RuntimeError(f"Stripe returned 402 for order {number()}"),
    lambda: RuntimeError(f"No customer cus_{letters()}"),
    lambda: RuntimeError(f"No charge ch_{letters(24)} for {an_id()}"),
    lambda: RuntimeError(f"order {chance.choice([404, 500, 17])} is gone\r\nsince {number()}"),
    lambda: RuntimeError(f"user{number()} was last seen at 2030-01-{number() % 18 + 10}T09:00:00Z"),
    lambda: RuntimeError(f"订单{number()}不存在"),
    lambda: RuntimeError(f"用户{number()}余额不足"),
    lambda: KeyError("address1"),
    lambda: KeyError("address2"),
    lambda: KeyError("sha256"),
    lambda: KeyError(number()),
    lambda: http_error(503, "Service Unavailable"),
    lambda: http_error(404, "Not Found"),
    lambda: http_error(404, "Not Found", "files.example.com"),
    lambda: api_error("card_declined"),
    lambda: api_error("rate_limited"),
    lambda: api_error(10004, indent=2),
    lambda: api_error(10005, indent=2),
    lambda: raised_by(json.loads, " " * number() + "<html>"),
    lambda: raised_by(int, "x" + letters(4)),
    lambda: raised_by(open, f"/missing/{letters(5)}/report.pdf"),
]


def causes_of(kind, times=200):
    return {Failure.of(kind()).cause for _ in range(times)}


def test_each_kind_of_error_has_one_cause_and_no_two_share_it():
    causes = [causes_of(kind) for kind in KINDS]
    assert [each for each in causes if len(each) > 1] == []
    assert len(set().union(*causes)) == len(KINDS)


def test_a_mail_servers_refusals_fall_together_by_their_codes(smtp):
    def send(to):
        return raised_by(client.sendmail, "shop@example.com", [to], "Hello")

    def recipient(reply):
        to = address()
        smtp.refusals[to] = f"{reply} <{to}>: Recipient address rejected"
        return send(to)

    def message(reply):
        smtp.reply_to_data = f"{reply} Message not accepted, id {an_id().hex}"
        return send(address())

    replies = ["451 4.3.0", "550 4.3.0", "550 5.1.1", "452 4.2.2"]
    kinds = [partial(refuse, reply) for refuse in (recipient, message) for reply in replies]
    with smtplib.SMTP("127.0.0.1", smtp.port, local_hostname="localhost") as client:
        causes = [causes_of(kind, times=20) for kind in kinds]
    assert [each for each in causes if len(each) > 1] == []
    assert len(set().union(*causes)) == len(kinds)


def test_the_mail_backends_refusals_keep_the_servers_code(db, smtp):
    for code in 550, 550, 553:
        to = address()
        smtp.refusals[to] = f"{code} Rejected"
        send_mail("Receipt", "Thank you.", "shop@example.com", [to])
    drain(raise_errors=False)
    assert [(group.cause, group.count) for group in dead_letters()] == [
        ("Discard: The mail server refused … 550 Rejected", 2),
        ("Discard: The mail server refused … 553 Rejected", 1),
    ]


def test_a_long_error_from_requests_keeps_the_reason_at_its_end():
    with socket.socket() as closed, requests.Session() as session:
        closed.bind(("127.0.0.1", 0))
        session.trust_env = False
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/users"
        (cause,) = causes_of(lambda: raised_by(session.get, f"{url}/{letters(number() % 50)}"), 5)
    assert "Connection refused" in cause


def test_the_databases_errors_fall_together_by_what_went_wrong(db):
    def run(sql, *params):
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute(sql, params)

    def duplicate():
        name = Counter.objects.create(name=address()).name
        return raised_by(run, "INSERT INTO app_counter VALUES (%s, 1)", name)

    kinds = [
        duplicate,
        lambda: raised_by(run, "INSERT INTO app_counter VALUES (%s, NULL)", an_id().hex),
    ]
    if connection.vendor == "postgresql":
        kinds.append(lambda: raised_by(run, "SELECT %s::integer", "x" + letters(4)))
    causes = [causes_of(kind, times=5) for kind in kinds]
    assert [len(each) for each in causes] == [1] * len(set().union(*causes))


@worker(max_attempts=1)
def parse(first: str, second: str):
    json.loads(first)
    json.loads(second)


def test_one_text_from_two_places_in_the_project_makes_two_groups(db):
    for texts in ("", "1"), ("", "2"), ("3", ""):
        parse.enqueue(*texts)
    drain(raise_errors=False)
    first, second = dead_letters()
    assert (first.count, second.count, first.cause) == (2, 1, second.cause)
    line = parse.target.__code__.co_firstlineno + 2
    assert (first.raised_in, second.raised_in) == (
        f"{parse.name}:{line}",
        f"{parse.name}:{line + 1}",
    )
