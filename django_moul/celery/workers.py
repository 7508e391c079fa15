"""A worker for each task: sending its jobs, and running them through Celery's tracer.

A task's job cannot be repeated once it has started. So a stop waits for it, and a crash discards
it. Celery's settings decide what happens next, in `losses.py`.
"""

import inspect
import os
import re
import time
from contextlib import suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass
from datetime import datetime
from fractions import Fraction
from functools import cache
from typing import Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from celery import exceptions, signals
from celery.app import trace
from celery.utils.time import maybe_iso8601, maybe_make_aware, rate
from celery.worker import state
from django.core.exceptions import ImproperlyConfigured
from django.db import InterfaceError, OperationalError

from django_moul import (
    Discard,
    DuplicateJob,
    InvalidJob,
    Limit,
    Requeue,
    Snooze,
    Worker,
    conf,
    current_job,
    worker,
)
from django_moul.celery import app, limits, losses, messages, revoking, store
from django_moul.celery.messages import Arguments, Raw
from django_moul.core.transitions import ON_DISCARD_META_KEY
from django_moul.jobs import registry
from django_moul.jobs.enqueue import enqueue_one
from django_moul.jobs.insert import Prepared
from django_moul.models import Job, JobQuerySet

LONGEST_RATE_PERIOD = 86400  # Seconds.
OPTIONS = ("limit", "fair", "timeout", "expires", "keep", "log", "tags")  # For MOUL["WORKERS"].


def jobs() -> JobQuerySet:
    """The jobs that are Celery's tasks. No other job has its losses reported to Celery."""
    return Job.objects.filter(**{f"meta__{ON_DISCARD_META_KEY}": losses.report.name})


# Declaring


def find(name: str) -> None:
    """Import the tasks as a Celery worker does, unless this one is known, and declare them."""
    if name not in app.get().tasks:
        app.load_tasks()
    declare_all()


def declare_all() -> None:
    for name in list(app.get().tasks):
        _worker_for(name)


def worker_name(task_name: str) -> str:
    """A task's name may be any text, such as "Send the digest"."""
    return re.sub(r"[^\w.:/<>-]", "_", task_name)


def _worker_for(name: str) -> Worker[..., Any]:
    known = registry.workers.get(worker_name(name))
    if known and known.function.__module__ == __name__:
        return known
    task = app.get().tasks.get(name)

    def handler(**arguments: Any) -> None:
        _run(arguments)

    handler.__signature__ = _signature(task)  # type: ignore[attr-defined]
    _refuse_options(name)
    given: dict[str, Any] = {
        "name": worker_name(name),
        "retry_on": (),
        "on_discard": losses.report.name,
    }
    if task is None:  # Another program has the task, so no node here may claim to have it.
        return Worker(handler, **given)
    return worker(handler, limit=_limit(task), timeout=task.time_limit or None, **given)


def _refuse_options(name: str) -> None:
    """An option outside OPTIONS would be overruled by the task's message, or not cover it all."""
    if others := conf.parse().options_for(worker_name(name)).keys() - set(OPTIONS):
        raise ImproperlyConfigured(
            f"{name} is a Celery task, so MOUL['WORKERS'] cannot set its {min(others)}. "
            f"It can set {', '.join(OPTIONS)}."
        )


def _signature(task: Any) -> inspect.Signature:
    """Keys can read the task's parameters and their defaults. Celery checks the call itself."""
    kinds = inspect.Parameter
    named = [
        kinds(each.name, kinds.KEYWORD_ONLY, default=each.default)
        for each in messages.parameters(task)
        if each.default is not each.empty
    ]
    return inspect.Signature([*named, kinds("_others", kinds.VAR_KEYWORD)])


def _limit(task: Any) -> Limit | None:
    """Celery spaces tasks evenly, so the period is made short: "10/m" is one in six seconds."""
    per_second = rate(task.rate_limit)
    if not per_second or app.get().conf.worker_disable_rate_limits:
        return None
    ratio = Fraction(per_second).limit_denominator(LONGEST_RATE_PERIOD)
    return Limit(rate=f"{ratio.numerator}/{ratio.denominator}s")


# Sending


def send(message: Raw, queue: str) -> None:
    headers = message["headers"]
    sender = _sender(message, queue)
    running = _running.get(None)
    if running and running.is_retried_by(headers):
        running.retry = _prepare(sender, message)
        return
    # Celery takes any text as an id, and lets one be used again. Such a job gets an id of its own.
    try:
        enqueue_one(_prepare(sender.using(id=headers["id"]), message))
    except (DuplicateJob, InvalidJob):
        if not (running and running.sent_before_it_was_lost(headers["id"])):
            enqueue_one(_prepare(sender, message))


def _sender(message: Raw, queue: str) -> Worker[..., Any]:
    headers = message["headers"]
    retries = {"retries": headers["retries"]} if headers.get("retries") else {}
    return _worker_for(headers["task"]).using(
        queue=queue,
        max_attempts=2,  # The second is for a task that was claimed ahead by a host that is lost.
        priority=int(message["properties"]["priority"] or 0),
        scheduled_at=_moment(headers.get("eta")),
        expires=_moment(headers.get("expires")),
        timeout=(headers.get("timelimit") or [None])[0] or None,
        meta={"task_id": str(headers["id"])} | retries,
    )


def _prepare(sender: Worker[..., Any], message: Raw) -> Prepared:
    if arguments := messages.readable(message):
        with suppress(InvalidJob):  # Celery's JSON can hold what a database's cannot, such as NaN.
            return sender.prepare(**arguments)
    return sender.prepare(**messages.opaque(message))


def _moment(given: str | None) -> datetime | None:
    return maybe_make_aware(maybe_iso8601(given), app.get().timezone) if given else None


# Running


@dataclass
class _Run:
    """One run of a task. To Celery's `Request`, this is both the pool and the broker."""

    request: Any = None
    error: BaseException | None = None  # What the task raised, even to retry or to be ignored.
    retry: Prepared | None = None  # The job as it is to run next, held until this run has ended.
    is_requeued: bool = False

    def is_retried_by(self, headers: dict[str, Any]) -> bool:
        ours = self.request.request_dict
        is_same = (headers["id"], headers["task"]) == (ours["id"], ours["task"])
        return is_same and not self.retry and headers["retries"] > ours["retries"]

    def sent_before_it_was_lost(self, task_id: str) -> bool:
        """A chain's ids are fixed, so a task that is delivered twice need not fork its chain."""
        if not self.request.delivery_info["redelivered"] or task_id == self.request.id:
            return False
        sent = jobs().filter(pk=store.fit(str(task_id))).first()
        if sent is None:
            return False
        return bool(messages.unseal(sent.args)["headers"]["parent_id"] == self.request.id)

    def reject(self, logger: object, errors: object, requeue: bool) -> None:
        self.is_requeued = requeue

    def apply_async(self, function: Any, args: tuple[Any, ...], **given: Any) -> None:
        given["accept_callback"](os.getpid(), time.monotonic())
        try:
            with limits.enforced(given["soft_timeout"], given["timeout"]):
                failed, value, runtime = function(*args)
        except exceptions.Reject:  # The tracer lets this out of a hook.
            failed, value, runtime = True, ExceptionInfo(), None
        if failed:
            error = value.exception
            self.error = error.exc if isinstance(error, ExceptionWithTraceback) else error
        given["callback"]((failed, value, runtime))


_running: ContextVar[_Run] = ContextVar("django_moul.celery_run")


def _run(arguments: Arguments) -> None:
    run = _Run()
    request = run.request = messages.request(arguments, on_reject=run.reject)
    if not _may_start(request):
        return
    # Within a job every logger takes INFO, and the tracer would then log each task's result.
    Context().run(_build_tracer, request.task)
    signals.task_received.send(sender=None, request=request)
    _running.set(run)
    try:
        request.execute_using_pool(run)
    finally:
        state.task_ready(request)

    error = run.error
    if run.retry:
        raise Requeue(run.retry) from getattr(error, "exc", None) or error
    if run.is_requeued:
        again = _sender(messages.unseal(arguments), current_job().queue)
        raise Requeue(again.prepare(**messages.redelivered(arguments))) from error
    if error and not isinstance(error, exceptions.Ignore | exceptions.Retry):
        # Celery has told the result and the errbacks. Any other ending would have them told again.
        raise Discard(f"{type(error).__name__}: {error}") from error


def _may_start(request: Any) -> bool:
    try:
        if revoking.is_revoked(request):
            Job.objects.filter(pk=current_job().id).cancel()
            return False
        return current_job().forbid_repeat()
    except (OperationalError, InterfaceError):
        raise Snooze(1) from None  # The task has not begun, so an outage must not fail it.


@cache
def _build_tracer(task: Any) -> None:
    celery_app = app.get()
    trace.setup_worker_optimizations(celery_app, messages.hostname())
    task.__trace__ = trace.build_tracer(
        task.name, task, celery_app.loader, messages.hostname(), app=celery_app
    )
