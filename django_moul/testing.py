"""Helpers for a project's own tests."""

import inspect
from collections.abc import Mapping
from typing import Any, Protocol

from django_moul import serialization
from django_moul.core.transitions import UNSTARTED
from django_moul.engine.drain import drain
from django_moul.jobs.worker import Worker, resolve
from django_moul.models import Job

__all__ = ["assert_enqueued", "drain"]


class _Task(Protocol):
    """A task of django.tasks or of its backport."""

    @property
    def module_path(self) -> str: ...


def assert_enqueued(
    worker: Worker[..., Any] | _Task | str,
    args: Mapping[str, Any] | None = None,
    *,
    count: int | None = None,
    **fields: Any,
) -> list[Job]:
    """Fail unless the worker has a job yet to start with these arguments, and return the matches.

    Arguments left out match anything. `fields` filter `Job`; `count` demands that many matches.
    """
    found = resolve(getattr(worker, "module_path", worker))  # type: ignore[arg-type]
    jobs = Job.objects.filter(worker=found.name, state__in=UNSTARTED).order_by("sequence")
    wanted = {name: _as_stored(found, name, value) for name, value in (args or {}).items()}
    matches = [
        job for job in jobs.filter(**fields) if wanted.items() <= _arguments(found, job).items()
    ]
    is_met = bool(matches) if count is None else len(matches) == count
    if not is_met:
        others = "".join(f"\n  {job.queue}: {job.args}" for job in jobs[:20]) or " none"
        raise AssertionError(
            f"Expected {'a job' if count is None else f'{count} jobs'} of {found.name} matching "
            f"{wanted | fields}, found {len(matches)}. Its jobs yet to start:{others}"
        )
    return matches


def _as_stored(worker: Worker[..., Any], name: str, value: object) -> object:
    codec = worker.arguments.models.get(name)
    return serialization.loads(codec.encode(value) if codec else serialization.encode(value))


def _arguments(worker: Worker[..., Any], job: Job) -> dict[str, Any]:
    """A job's arguments by name. A task's are stored as they were passed, in args and kwargs."""
    task = getattr(worker, "task", None)
    if task is None:
        return dict(job.args)
    names = [
        parameter.name
        for parameter in inspect.signature(task.func).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    if task.takes_context:
        names = names[1:]
    positional = dict(zip(names, job.args.get("args", ()), strict=False))
    return {**job.args, **positional, **job.args.get("kwargs", {})}
