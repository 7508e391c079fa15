"""django.tasks, or on Django 5.2 its backport, `django_tasks`.

On Django 6 both may be in use, since packages such as Wagtail import the backport whatever the
version. Their tasks run as any other does. But the backport has signals and exceptions of its own,
so once something has imported those, we send and raise them as well as Django's.
"""

import sys
from functools import cache
from typing import TYPE_CHECKING, Any

import django

if TYPE_CHECKING or django.VERSION >= (6, 0):
    from django.tasks import base, signals, task_backends
    from django.tasks.backends.base import BaseTaskBackend
    from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
    from django.utils.json import normalize_json
else:
    try:
        from django_tasks import __version__ as backport_version
    except ImportError as error:
        raise ImportError("On Django 5.2, install django-moul[tasks].") from error
    if [int(part) for part in backport_version.split(".")[:2]] < [0, 12]:
        raise ImportError(
            f"MoulBackend needs django-tasks 0.12 or later, and {backport_version} is installed. "
            "Upgrade it together with any package that pins it: Wagtail 7.3 is the first to allow "
            "0.12. Until then, take MoulBackend out of TASKS; @worker does not need it."
        )
    from django_tasks import base, signals, task_backends
    from django_tasks.backends.base import BaseTaskBackend
    from django_tasks.exceptions import InvalidTaskError as InvalidTask
    from django_tasks.exceptions import TaskResultDoesNotExist
    from django_tasks.utils import normalize_json

__all__ = [
    "BaseTaskBackend",
    "InvalidTask",
    "TaskResultDoesNotExist",
    "base",
    "invalid_task",
    "is_task",
    "no_such_result",
    "normalize_json",
    "signal_modules",
    "signals",
    "task_backends",
]


def is_task(candidate: object) -> bool:
    backport = sys.modules.get("django_tasks.base", base)
    return isinstance(candidate, base.Task | backport.Task)


def signal_modules() -> list[Any]:
    """Each framework's module of signals. One that was never imported can have no receivers."""
    backport = sys.modules.get("django_tasks.signals", signals)
    return [signals] if backport is signals else [signals, backport]


def invalid_task(message: str) -> Exception:
    return _error_of_both(InvalidTask, "InvalidTaskError")(message)


def no_such_result(message: str) -> Exception:
    return _error_of_both(TaskResultDoesNotExist, "TaskResultDoesNotExist")(message)


def _error_of_both(ours: Any, name_in_backport: str) -> type[Exception]:
    theirs = getattr(sys.modules.get("django_tasks.exceptions"), name_in_backport, ours)
    both: type[Exception] = ours if theirs is ours else _subclass(ours, theirs)
    return both


@cache
def _subclass(*bases: Any) -> type[Exception]:
    return type(bases[0].__name__, bases, {"__module__": bases[0].__module__})
