"""The declared workers by name, and which callable each stands for, so that no job runs another."""

import inspect
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from traceback import walk_stack
from types import CodeType
from typing import TYPE_CHECKING, Any, Self

from django_moul import validation
from django_moul.exceptions import DuplicateWorker, InvalidJob, UnknownWorker
from django_moul.validation import signature

if TYPE_CHECKING:
    from django_moul.jobs.worker import Worker

logger = logging.getLogger("django_moul")

_FRAMEWORKS = ("django_moul.", "django.tasks", "django_tasks")

workers: dict[str, "Worker[..., Any]"] = {}

# An adapter is given an object that is not a worker, such as a django.tasks task. If it knows
# that kind of object, it declares a worker for it and returns that worker.
adapters: list[Callable[[object], "Worker[..., Any] | None"]] = []

# A finder is given a name that no worker has. If it knows that name, it declares the worker.
finders: list[Callable[[str], None]] = []


def register(worker: "Worker[..., Any]") -> None:
    for name in worker.names:
        if name in workers and not _replaces(worker, workers[name]):
            raise _clash(name, workers[name], worker)
    _check_limit_group(worker)
    workers.update(dict.fromkeys(worker.names, worker))


def get(name: object) -> "Worker[..., Any]":
    """A worker that is already declared. This imports nothing, so the name may be untrusted."""
    if not isinstance(name, str) or name not in workers:
        nearest = validation.hint(name, workers)
        raise UnknownWorker(f"Unknown worker {name!r:.200}.{nearest}", "worker")
    return workers[name]


def find(name: str) -> "Worker[..., Any] | None":
    """The worker of this name, if any. A dotted path's module is imported to look for it."""
    module, _, attribute = name.rpartition(".")
    # To import a `__main__` module would run its program.
    if name not in workers and module and not module.endswith("__main__"):
        try:
            adapt(getattr(import_module(module), attribute, None))
        except (Exception, SystemExit) as error:
            is_absent = isinstance(error, ImportError) and f"{module}.".startswith(f"{error.name}.")
            level = logging.DEBUG if is_absent else logging.ERROR
            logger.log(level, "Cannot import %s", module, exc_info=True)
    for finder in finders:
        if name not in workers:
            finder(name)
    return workers.get(name)


def adapt(candidate: object) -> "Worker[..., Any] | None":
    """The worker that runs this object, if an adapter knows its kind."""
    return next(filter(None, (adapter(candidate) for adapter in adapters)), None)


def _replaces(new: "Worker[..., Any]", old: "Worker[..., Any]") -> bool:
    if new.target == old.target:
        return True
    return new.path == old.path and new.origin.is_reload_of(old.origin)


def _clash(name: str, first: "Worker[..., Any]", second: "Worker[..., Any]") -> DuplicateWorker:
    return DuplicateWorker(
        f"{_describe(first.target)} and {_describe(second.target)} are both "
        f"named {name!r}, so a job of one could run the other. They are declared at "
        f"{first.origin.place} and {second.origin.place}. Give each its own name=, or use "
        "functools.wraps in the decorator beneath @worker."
    )


def _check_limit_group(worker: "Worker[..., Any]") -> None:
    """The workers of a group share one limit, so they must agree on its size."""
    limit = worker.options.get("limit")
    if not limit or not limit.group:
        return
    size = (limit.running, limit.starts, limit.period)
    for other in workers.values():
        theirs = other.options.get("limit")
        if other.name == worker.name or not theirs or theirs.group != limit.group:
            continue
        if (theirs.running, theirs.starts, theirs.period) != size:
            message = f"{other.name} gives the group {limit.group!r} another limit."
            raise InvalidJob(message, "limit")


# Telling callables apart


@dataclass(frozen=True)
class Origin:
    """Where a worker was declared.

    A function's own name cannot tell a reload from a clash: closures from one factory, lambdas
    and the wrappers of a decorator without `functools.wraps` all share theirs. But Python makes
    a new code object each time that it imports a module, so `module_code` can.
    """

    place: str  # The file and line of the declaration.
    module: str | None  # The module that was being imported, or else the main program.
    module_code: CodeType | None

    @classmethod
    def here(cls) -> Self:
        place = ""
        for frame, line in walk_stack(sys._getframe()):
            module = frame.f_globals.get("__name__", "")
            if not place and not module.startswith(_FRAMEWORKS):
                place = f"{frame.f_code.co_filename}:{line}"
            if frame.f_code.co_name == "<module>":
                return cls(place, module, frame.f_code)
        return cls(place, None, None)

    def is_reload_of(self, earlier: "Origin") -> bool:
        return self.module == earlier.module and self.module_code is not earlier.module_code


def path_of(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def _describe(function: Callable[..., Any]) -> str:
    """The function's path, and those of any functions that a decorator has hidden inside it."""
    path = path_of(function)
    hidden = [path_of(each) for each in _inner_functions(function) if path_of(each) != path]
    return f"{path} (around {', '.join(hidden)})" if hidden else path


def refuse_method(function: Callable[..., Any], owner: type | None = None) -> None:
    """A job has no instance, so its first argument would silently be taken for `self`.

    Until the class (`owner`) exists, only the name of the first parameter shows a method.
    """
    if not inspect.isfunction(function):  # A bound or static method needs no instance.
        return
    if owner:
        candidates: list[Callable[..., Any]] = [function, *_inner_functions(function)]
        is_method = any(_scope(each) == owner.__qualname__ for each in candidates)
    else:
        is_in_class = _scope(function) != "" and not _scope(function).endswith("<locals>")
        is_method = is_in_class and [*signature(function).parameters][:1] in (["self"], ["cls"])
    if is_method:
        raise InvalidJob(
            f"{_describe(function)} is a method, and a job has no instance to call it on. Declare "
            "a function that takes a primary key, or put @staticmethod above @worker."
        )


def _scope(function: Callable[..., Any]) -> str:
    return function.__qualname__.rpartition(".")[0]


def _inner_functions(function: Any) -> list[Callable[..., Any]]:
    """The functions in a closure, such as the one inside a decorator's wrapper."""
    values = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # The variable has not been assigned.
            values.append(cell.cell_contents)
    return [value for value in values if inspect.isfunction(value)]
