"""What `celery worker` does as it starts and stops, in the processes of `moul_worker`.

Celery's pool is forked from its main process, and inherits what was set up there. Our nodes start
afresh. So the signals that set a process up are sent in each node, and those that tell of the whole
worker in the supervisor.
"""

import logging
import math
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from celery import Task, signals
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from django_moul.celery import app, beat, messages, workers
from django_moul.conf import settings
from django_moul.signals import node_stopping

logger = logging.getLogger("django_moul")

LEVELS = [logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG]  # By verbosity.
UNSENT_SIGNALS = (
    "beat_init",
    "heartbeat_sent",
    "task_rejected",
    "task_unknown",
    "worker_before_create_process",
)


class _Worker:
    """What receivers get in place of Celery's worker and its consumer."""

    pool_cls = "solo"  # Otherwise Celery would close Django's connection pools after each task.

    def __init__(self) -> None:
        self.app = app.get()
        self.hostname = messages.hostname()


@contextmanager
def as_supervisor(given: Namespace) -> Iterator[None]:
    """Celery's settings fill in the options that the command was not given."""
    _load()
    chosen = app.get().conf
    given.processes = given.processes or chosen.worker_concurrency or "auto"
    given.max_jobs = given.max_jobs or chosen.worker_max_tasks_per_child
    if not given.max_memory and chosen.worker_max_memory_per_child:
        given.max_memory = math.ceil(chosen.worker_max_memory_per_child / 1024)
    _refuse_unsupported(given.concurrency or settings().concurrency)
    _warn_of_differences()
    beat.declare()
    signals.worker_ready.send(sender=_Worker())
    try:
        yield
    finally:
        signals.worker_shutdown.send(sender=_Worker())


@contextmanager
def as_node(verbosity: int) -> Iterator[None]:
    celery_app = app.get()
    name = messages.hostname()
    _load()
    signals.celeryd_init.send(sender=name, instance=_Worker(), conf=celery_app.conf, options={})
    signals.worker_init.send(sender=_Worker())
    celery_app.log.setup(LEVELS[verbosity], hostname=name)
    signals.celeryd_after_setup.send(sender=name, instance=_Worker(), conf=celery_app.conf)
    connections.close_all()  # Celery would take them for a parent's, and close their sockets.
    celery_app.loader.init_worker_process()
    signals.worker_process_init.send(sender=name)
    workers.declare_all()  # A receiver may have registered more tasks.
    node_stopping.connect(_announce_stop)
    try:
        yield
    finally:
        signals.worker_process_shutdown.send(sender=name, pid=os.getpid(), exitcode=0)


def _load() -> None:
    app.load_tasks()
    workers.declare_all()


def _announce_stop(**kwargs: Any) -> None:
    signals.worker_shutting_down.send(messages.hostname(), sig="SIGTERM", how="Warm", exitcode=0)


def _refuse_unsupported(concurrency: int) -> None:
    celery_app = app.get()
    conf = celery_app.conf
    tasks = celery_app.tasks.values()
    queues = celery_app.amqp.queues.values()
    exchanges = {queue.exchange.type for queue in queues if queue.exchange is not None}
    unsupported = {
        "bootsteps": any(celery_app.steps.values()),
        f"worker_pool = {conf.worker_pool!r}": conf.worker_pool not in ("prefork", "solo"),
        "exchanges that are not direct, or broadcast queues": exchanges - {"direct"},
        "task_protocol = 1": conf.task_protocol == 1,
        "Task.Strategy": any(task.Strategy != Task.Strategy for task in tasks),
        "soft_time_limit with a --concurrency above 1": concurrency > 1
        and any(task.soft_time_limit for task in tasks),
    }
    if found := [name for name, is_used in unsupported.items() if is_used]:
        raise ImproperlyConfigured(f"moul_worker does not support Celery's {', '.join(found)}.")


def _warn_of_differences() -> None:
    """Tasks still run in spite of these, so they stop no worker."""
    conf = app.get().conf
    if not conf.task_always_eager and not str(conf.broker_write_url).startswith("moul:"):
        logger.warning("Celery's broker_url is not moul://, so its tasks go to another broker.")
    if conf.worker_send_task_events or conf.task_send_sent_event:
        logger.warning("moul_worker sends no Celery events. The admin shows what Flower would.")
    if conf.task_queue_max_priority:
        logger.warning("task_queue_max_priority is for RabbitMQ. Here a lower priority runs first.")
    for name in UNSENT_SIGNALS:
        if getattr(signals, name).receivers:
            logger.warning("moul_worker does not send Celery's signal %s.", name)
