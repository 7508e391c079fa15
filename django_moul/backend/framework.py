"""django.tasks, or on Django 5.2 its backport."""

import logging
from typing import TYPE_CHECKING

import django
from django.conf import settings
from django.utils.log import RequireDebugTrue

if TYPE_CHECKING or django.VERSION >= (6, 0):
    from django.tasks import base, signals, task_backends
    from django.tasks.backends.base import BaseTaskBackend
    from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
    from django.utils.json import normalize_json
else:
    try:
        from django_tasks import base, signals, task_backends
    except ImportError as error:
        raise ImportError("On Django 5.2, install django-moul[tasks].") from error
    from django_tasks.backends.base import BaseTaskBackend
    from django_tasks.exceptions import InvalidTaskError as InvalidTask
    from django_tasks.exceptions import TaskResultDoesNotExist
    from django_tasks.utils import normalize_json

__all__ = [
    "BaseTaskBackend",
    "InvalidTask",
    "TaskResultDoesNotExist",
    "base",
    "is_heard",
    "normalize_json",
    "signals",
    "task_backends",
]

_LOG_START, _LOG_FINISH = (
    [entry for entry in signal.receivers if entry[0][0] == id(receiver)]
    for signal, receiver in [
        (signals.task_started, signals.log_task_started),
        (signals.task_finished, signals.log_task_finished),
    ]
)


def is_heard() -> bool:
    """Whether signalling a start or a success would have any effect.

    Django's own receivers are always connected. On stock production settings they build two
    records that no handler writes, which costs more than all the rest of a job.
    """
    if (signals.task_started.receivers, signals.task_finished.receivers) != (
        _LOG_START,
        _LOG_FINISH,
    ):
        return True
    logger = signals.logger if signals.logger.isEnabledFor(logging.INFO) else None
    while logger:
        for handler in logger.handlers:
            if handler.level <= logging.INFO and (
                RequireDebugTrue not in map(type, handler.filters) or settings.DEBUG
            ):
                return True
        logger = logger.parent if logger.propagate else None
    return False
