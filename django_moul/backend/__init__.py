"""A backend for django.tasks: each task is a worker, named by its module path."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from weakref import WeakSet

import msgspec
from django.core.exceptions import ImproperlyConfigured

from django_moul import options, validation
from django_moul.backend import framework, results
from django_moul.backend.framework import BaseTaskBackend, base, normalize_json, task_backends
from django_moul.backend.results import Result, Sent, Task
from django_moul.backend.worker import TaskWorker
from django_moul.exceptions import InvalidJob
from django_moul.jobs import registry
from django_moul.models import Job

__all__ = ["MoulBackend", "MoulTask"]


_OPTIONS = {k: check for k, check in options.WORKER.items() if k not in ("queue", "priority")}
_TASK_OPTIONS = [*_OPTIONS, "secret"]
_QUEUE_NAME = {"queue_name": options.queue_name}

_declared: WeakSet[Callable[..., Any]] = WeakSet()  # The functions that have been given a worker.


@dataclass(frozen=True, slots=True, kw_only=True)
class MoulTask(base.Task):  # type: ignore[type-arg]
    """The options that `@task(…)` takes besides Django's own. None means the backend's."""

    max_attempts: int | None = None
    timeout: options.Duration | None = None
    expires: options.Duration | None = None
    tags: Iterable[str] | None = None
    backoff: options.Backoff | None = None
    retry_on: type[BaseException] | Iterable[type[BaseException]] | None = None
    keep: options.Duration | None = None
    log: str | int | None = None
    secret: Iterable[str] | None = None


class MoulBackend(BaseTaskBackend):
    """The backend to name in TASKS, which runs each task of django.tasks as a job."""

    task_class = MoulTask
    supports_async_task = supports_defer = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, {"QUEUES": []} | params)
        try:
            self.options = {"max_attempts": 1} | validation.clean(self.options, _OPTIONS, "option")
        except InvalidJob as error:
            raise ImproperlyConfigured(f"TASKS[{alias!r}]['OPTIONS']: {error}") from None

    def validate_task(self, task: Task) -> None:
        """Django calls this as a task is defined, which is when its worker is declared too."""
        try:
            super().validate_task(task)
        except framework.InvalidTask as error:
            raise framework.invalid_task(str(error)) from None
        try:
            validation.clean({"queue_name": task.queue_name}, _QUEUE_NAME, "option")
            self._worker(task)
        except InvalidJob as error:
            raise framework.invalid_task(f"{task.module_path}: {error}") from None

    def enqueue(self, task: Task, args: Any, kwargs: Any) -> Result:  # type: ignore[override]
        self.validate_task(task)
        worker = self._worker(task)
        now = datetime.now(UTC)
        run_after = task.run_after.timestamp() if task.run_after else None
        sent = Sent(self.alias, now.timestamp(), int(task.priority), run_after)
        # Only what `using()` has changed since the task was defined may override MOUL["WORKERS"].
        given = {
            name: value
            for name, value in self._options(task).items()
            if name in options.JOB and value != worker.declared.get(name)
        }
        given["scheduled_at"] = task.run_after or now
        given["meta"] = {results.META_KEY: msgspec.to_builtins(sent)}
        call = {"args": normalize_json(args), "kwargs": normalize_json(kwargs)}
        job = worker.using(**given).enqueue(**{name: part for name, part in call.items() if part})
        result = results.of_job(task, job)
        for signals in framework.signal_modules():
            signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Result:
        try:
            job = Job.objects.get(pk=options.identifier(result_id))
        except (ValueError, Job.DoesNotExist):
            raise framework.no_such_result(result_id) from None
        worker = registry.find(job.worker)
        if not isinstance(worker, TaskWorker):
            raise framework.no_such_result(f"{job.id} is a job of {job.worker}, which is no task.")
        return results.of_job(worker.task, job)

    def _options(self, task: Task) -> dict[str, Any]:
        own = {name: getattr(task, name, None) for name in _TASK_OPTIONS}
        given = {name: value for name, value in own.items() if value is not None}
        # Django runs higher priorities first, and we run lower ones first.
        return self.options | given | {"queue": task.queue_name, "priority": -int(task.priority)}

    def _worker(self, task: Task) -> TaskWorker:
        worker = registry.workers.get(task.module_path)
        # After its module is reloaded, a task may live on wherever it had been imported.
        if not (isinstance(worker, TaskWorker) and task.func in _declared):
            worker = TaskWorker(task, **self._options(task))
            registry.register(worker)
            _declared.add(task.func)
        return worker


def _adopt(found: Any) -> TaskWorker | None:
    """Declare a task whose own backend is another: it was sent here with `using(backend=…)`."""
    if framework.is_task(found):
        for backend in task_backends.all():
            if isinstance(backend, MoulBackend):
                return backend._worker(found)
    return None


registry.adapters.append(_adopt)
