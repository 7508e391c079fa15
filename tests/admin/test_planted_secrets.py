"""Secrets are planted in jobs that quote them, and then sought in all that we show or send."""

import json
import logging
import os
import random
import string
from io import StringIO
from urllib.parse import quote

import pytest
from django.core.management import call_command

from django_moul import Discard, current_job, worker
from django_moul.models import Job
from tests import sentry
from tests.admin.pages import DEAD_LETTERS, JOBS, OVERVIEW, url_of
from tests.events import happened, record

CASES = int(os.environ.get("ORACLE_CASES", 24))
PIECE = 8  # No run of this many of a secret's characters may be found.

logger = logging.getLogger("planted")

# Ways to hold a secret in an argument of an innocent name.
HOLDERS = [
    lambda secret: {"password": secret},
    lambda secret: {"account": {"apiKey": [secret]}},
    lambda secret: [["Authorization", f"Basic {secret}"]],
    lambda secret: [{"name": "card_number", "value": secret}],
    lambda secret: ["mysql", "--password", secret],
    lambda secret: f"https://example.com/?page=2&token={secret}&sort=name",
    lambda secret: f"host=db password={secret} user=ann",
    lambda secret: str({"token": {"value": secret}}),
]
# Ways for a handler to repeat it.
QUOTES = [
    lambda secret: f"{secret} was refused",
    lambda secret: f"was refused: {[secret]!r}",
    lambda secret: f"was refused: /check/{quote(str(secret))}",
    lambda secret: f"was refused: {str(secret)[:14]}",
    lambda secret: f"was refused: {'-' * 980}{secret}{'-' * 3000}",  # It lies across a cut.
]


def secret_of(seed):
    """Handlers derive a secret from its seed, so that no line of source holds it."""
    chance = random.Random(seed)
    if chance.random() < 0.25:
        return chance.randrange(10**15, 10**16)
    length = chance.choice([12, 40, 300, 3000])
    return "".join(chance.choices(string.ascii_letters + string.digits, k=length))


def quoted(seed):
    return QUOTES[seed % len(QUOTES)](secret_of(seed))


def blurt(seed):
    text = quoted(seed)
    current_job().progress(1, 2, text)
    logger.info("%s", text)
    logger.error("It %s", text, extra={"detail": (text,)})
    logger.error("It has password=%s", secret_of(-seed - 0.5))  # Only its name gives this away.
    return text


@worker(max_attempts=1, log="INFO")
def fail(seed, data):
    raise (Discard if seed % 4 == 0 else ValueError)(blurt(seed))


@worker(max_attempts=1, log="INFO")
async def fail_in_a_group(seed, data):
    raise ExceptionGroup("was refused", [KeyError(blurt(seed))])


@worker(max_attempts=1, log="INFO")
def sign_in(seed):
    current_job().step("sign in", lambda: {"access_token": secret_of(seed)})
    raise ValueError(blurt(seed))


@worker(max_attempts=2, backoff=lambda attempt: 0, log="INFO", secret=["body"])
def send(seed, body):
    text = blurt(seed)
    if current_job().attempt == 1:
        raise ValueError(text)
    return current_job().step("deliver", str, text)


@worker(max_attempts=2, backoff=lambda attempt: 3600)  # A job's only attempt is never batched.
def charge(seed, data):
    raise ValueError(quoted(seed))


@charge.batch(size=50)
def charge_all(items):
    seeds = [item.args["seed"] for item in items]
    record("batched", size=len(seeds))
    return [ValueError(quoted(seeds[place - 1])) for place in range(len(seeds))]


@worker
def issue(seed, note):
    return {"token": secret_of(seed)}


def plant(seed):
    secret = secret_of(seed)
    data = random.Random(f"holder {seed}").choice(HOLDERS)(secret)
    match seed % 6:
        case 0:
            return fail.enqueue(seed, data)
        case 1:
            return fail_in_a_group.enqueue(seed, data)
        case 2:
            return sign_in.enqueue(seed)
        case 3:
            return send.enqueue(seed, f"Go to https://example.com/reset/{secret} today.")
        case 4:
            return charge.enqueue(seed, data)
    return issue.enqueue(seed, secret)


if os.environ.get("WATCH_PLANTED"):  # In the worker that the test starts.
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

    sentry.start(auto_enabling_integrations=False)
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
    trace.set_tracer_provider(provider)


def printed(*arguments):
    call_command("moul_worker", *arguments, stdout=(out := StringIO()))
    return out.getvalue()


def pieces(text):
    return {text[start : start + PIECE] for start in range(len(text) - PIECE + 1)}


@pytest.mark.oracle
@pytest.mark.parametrize("major", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_no_planted_secret_is_shown_or_sent(site, staff, major):
    seeds = range(major * CASES, (major + 1) * CASES)
    jobs = [plant(seed) for seed in seeds]
    process = site.burst(
        MOUL={
            "IMPORTS": [__name__],
            "MIDDLEWARE": ["django_moul.contrib.opentelemetry"],
            "SENTRY_ARGUMENTS": True,
        },
        env=sentry.environment(major) | {"WATCH_PLANTED": "1"},
    )
    assert max(batch.size for batch in happened("batched")) > 1
    client = staff("view_job")
    pages = [OVERVIEW, JOBS, DEAD_LETTERS, "/api/moul/default/records"]
    pages += [url_of(job) for job in jobs]
    places = {url: client.get(url).text for url in pages}
    for subcommand in "list", "list-failed", "status":
        places[subcommand] = printed(subcommand) + printed(subcommand, "--json")
    places["causes"] = str(list(Job.objects.values_list("cause")))
    places["console and OpenTelemetry"] = process.output
    places["Sentry"] = json.dumps([event.data for event in happened("sentry event")])

    secrets = set().union(*(pieces(f"{secret_of(s)}{secret_of(-s - 0.5)}") for s in seeds))
    issued = {url_of(job) for job in jobs if job.worker == issue.name}
    for place, text in places.items():
        assert place in issued or "was refused" in text, place
        found = min(secrets & pieces(text), default=None, key=text.find)
        assert not found, f"{place}: {text[max(0, text.find(found) - 300) :][:400]}"
    assert '"exception.stacktrace"' in process.output and "failed on attempt" in process.output
    assert ('"logentry"' in places["Sentry"]) == (major == 2)
