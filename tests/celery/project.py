"""A Celery app as a project would have it. Nothing here knows of django-moul."""

import os
import signal
import sys
import time
from contextlib import suppress

from celery import Celery, Task, signals
from celery.exceptions import Reject, SoftTimeLimitExceeded
from django.contrib.auth import get_user_model
from django.db import IntegrityError, transaction

from tests.events import happened, record, until

app = Celery("project", broker="moul://", backend="moul://", set_as_current=False)
app.config_from_object("django.conf:settings", namespace="CELERY")
app.conf.accept_content = ["json", "pickle"]
app.conf.task_routes = {"*.connect": {"queue": "app:network"}}


@app.task
def add(x, y=1):
    return x + y


@app.task
def echo(value=None):
    record("echo", value=value)
    return value


@app.task
def log_in(user, password):
    raise ValueError(f"{user} cannot log in with {password}")


@app.task
def fail_until(event):
    if not happened(event):
        raise ValueError("not yet")
    return "mended"


@app.task
def errback(request, error, traceback):
    record("errback", task=request.id, error=type(error).__name__)


@app.task
def clumsy_errback(request, error, traceback):
    record("errback", task=request.id, error=type(error).__name__)
    with suppress(IntegrityError):  # In a transaction, this would leave it broken.
        get_user_model().objects.create(username=None)


def _exit_once():
    record("exiting")
    if len(happened("exiting")) == 1:
        sys.exit(1)


@app.task
def exiting_errback(request, error, traceback):
    _exit_once()
    record("errback", task=request.id, error=type(error).__name__)


class ExitsOnceDone(Task):
    def on_success(self, value, task_id, args, kwargs):
        _exit_once()


@app.task(base=ExitsOnceDone)
def succeed_and_exit():
    return 1


@app.task(base=ExitsOnceDone, ignore_result=True, acks_late=True, reject_on_worker_lost=True)
def succeed_twice():
    return 1


@app.task(bind=True, autoretry_for=[OSError], retry_backoff=True)
def connect(self):
    if not self.request.retries:
        raise OSError("down")
    self.update_state(state="PROGRESS", meta={"done": 1})
    return self.AsyncResult(self.request.id).info


@app.task(bind=True, max_retries=2)
def count_up(self, number, goal):
    if number < goal:
        with transaction.atomic():  # Its rollback must not take the retry away.
            raise self.retry(args=[number + 1, goal], exc=OSError("down"), countdown=60)
    return [number, self.request.retries]


@app.task(bind=True, acks_late=True)
def reject_once(self):
    if not self.request.delivery_info["redelivered"]:
        raise Reject("busy", requeue=True)
    return "redelivered"


@app.task(bind=True)
def hand_over(self):
    self.replace(add.s(1, 2))


@app.task(name="Send the digest", rate_limit="10/m")
def digest():
    record("digest")


class Hooked(Task):
    def __call__(self, *args, **kwargs):
        return [self.request.id, super().__call__(*args, **kwargs)]

    def on_success(self, value, task_id, args, kwargs):
        record("on_success")


@app.task(base=Hooked, bind=True)
def hooked(self):
    return self.request.id


@app.task(soft_time_limit=0.1)
def tidy_up():
    try:
        time.sleep(30)
    except SoftTimeLimitExceeded:
        return "tidied"


@app.task(time_limit=0.1)
def overrun():
    try:
        time.sleep(30)
    except Exception:
        return "a hard limit cannot be caught"


def _hold(name):
    record("holding", what=name)
    until(lambda: happened("release"), 60)
    return name


def _die_once(name):
    record("dying", what=name)
    if len(happened("dying", what=name)) == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return name


@app.task
def hold(name):
    return _hold(name)


@app.task(acks_late=True)
def hold_late(name):
    return _hold(name)


@app.task
def die(name):
    return _die_once(name)


@app.task(acks_late=True)
def die_late(name):
    return _die_once(name)


@app.task(acks_late=True, reject_on_worker_lost=True)
def die_and_return(name):
    return _die_once(name)


def _note_signal(signal, **kwargs):
    record("signal", which=signal.name)


WORKER_SIGNALS = """celeryd_init worker_init after_setup_logger worker_process_init worker_ready
    worker_shutting_down worker_process_shutdown worker_shutdown""".split()  # noqa: SIM905

for name in [*WORKER_SIGNALS, "task_failure", "task_revoked"]:
    getattr(signals, name).connect(_note_signal)
