"""A handler's log records: marked with their job, shown on the console, and kept on request."""

import logging

import pytest
from asgiref.sync import sync_to_async
from django.db import transaction

from django_moul import InvalidJob, current_job, worker
from django_moul.models import LogLine
from django_moul.testing import drain
from tests.app.models import Counter
from tests.events import happened, reaches, record, until
from tests.internals import logs

logger = logging.getLogger("shop.orders")


def messages(job):
    return [line.message for line in logs.lines_of(job.id)]


@worker
def chat():
    logger.debug("a detail")
    logger.info("packing %s", "\x1b[31mparcel")
    logger.warning("short of boxes", extra={"worker": "Ann"})


@worker(log="info")
async def achat():
    await sync_to_async(chat)()
    logging.getLogger("django.request").debug("below that logger's own level")
    logger.info("back on the loop")


@worker(log="INFO", atomic=True, max_attempts=2, backoff=lambda attempt: 0)
def chat_and_roll_back():
    logger.info("attempt %d \0 \ud800 😀", current_job().attempt)
    if current_job().attempt == 1:
        raise ValueError("boom")
    try:
        {}["missing"]
    except KeyError:
        logger.exception("carrying on")


@worker(log=logging.DEBUG)
def flood():
    for number in range(logs.MAX_LINES + 500):
        logger.debug("%d", number)
    logger.debug("x" * 10**6)
    logger.debug("%d", "not a number")


@worker(log="INFO")
def chat_and_wait():
    logger.info("before")
    until(lambda: happened("go"))
    with transaction.atomic():
        logger.info("after")
        transaction.set_rollback(True)


class Storing(logging.Handler):
    def emit(self, record):
        Counter.objects.create(name=record.job_id)


@worker(max_attempts=1)
async def log_on_the_loop():
    audit = logging.getLogger("shop.audit")
    audit.handlers = [Storing()]
    try:
        raise ValueError("the real error")
    except ValueError:
        audit.exception("It went wrong")
        raise


def test_records_are_marked_and_the_projects_handlers_get_no_more_of_them(db, caplog):
    plain, kept = chat.enqueue(), achat.enqueue()
    drain()
    logger.info("outside")
    logger.warning("outside")
    seen = [(getattr(r, "job_id", None), getattr(r, "worker", None)) for r in caplog.records]
    assert seen == [(plain.id, "Ann"), (kept.id, "Ann"), (None, None)]
    assert messages(plain) == []
    assert messages(kept) == ["packing \x1b[31mparcel", "short of boxes", "back on the loop"]

    caplog.clear()
    caplog.set_level("INFO")
    chat.enqueue()
    drain()
    assert caplog.records[0].worker == chat.name


def test_a_loggers_filters_apply_before_a_line_is_kept(db):
    def hide_boxes(record):
        return "boxes" not in record.msg

    job = achat.enqueue()
    logger.addFilter(hide_boxes)
    drain()
    logger.removeFilter(hide_boxes)
    assert len(messages(job)) == 2


def test_lines_are_bounded_and_go_with_their_job(db):
    job = flood.enqueue()
    drain()
    first, *_, long, broken = messages(job)
    assert (len(messages(job)), first) == (logs.MAX_LINES, "502")
    assert len(long) < 5000
    assert "could not be formatted" in broken
    job.delete()
    assert not LogLine.objects.exists()


@pytest.mark.parametrize("level", ["LOUD", True, -1, 1.5])
def test_a_level_that_does_not_exist_is_refused(level):
    with pytest.raises(InvalidJob, match="logging level"):
        worker(log=level)(messages)


def test_a_worker_shows_lines_and_keeps_them_live_and_through_a_rollback(site):
    plain, rolled_back = chat.enqueue(), chat_and_roll_back.enqueue()
    waiting = chat_and_wait.enqueue()
    on_loop = log_on_the_loop.enqueue()
    process = site.worker()
    until(lambda: messages(waiting) == ["before"])
    record("go")
    reaches(waiting, "completed")
    assert messages(waiting) == ["before", "after"]

    until(lambda: len(messages(rolled_back)) == 3)
    lines = logs.lines_of(rolled_back.id)
    assert [(line.attempt, line.level) for line in lines] == [
        (1, "INFO"),
        (2, "INFO"),
        (2, "ERROR"),
    ]
    assert lines[0].message == "attempt 1 \\x00 \\ud800 😀"
    assert lines[2].message.endswith("KeyError: 'missing'")

    # A log handler that uses the ORM is moved off the event loop, where it would raise.
    assert reaches(on_loop, "discarded").error == "ValueError: the real error"
    until(Counter.objects.filter(name=on_loop.id).exists)

    reaches(plain, "completed")
    assert f"INFO    {chat.name} {plain.id}: packing " in process.output
    assert process.output.count("short of boxes") == 1
    assert "a detail" not in process.output
    assert "\x1b" not in process.output
