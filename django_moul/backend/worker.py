"""The worker that runs a task, and sends the signals of its start and finish."""

import asyncio
from collections.abc import Callable
from inspect import iscoroutinefunction
from typing import Any

from asgiref.sync import sync_to_async
from django.dispatch import receiver
from django.utils import timezone

from django_moul import masking, serialization
from django_moul.backend import results
from django_moul.backend.framework import base, normalize_json, signal_modules, task_backends
from django_moul.backend.results import Result, Status, Task
from django_moul.engine import drain
from django_moul.engine.attempt.attempt import Attempt
from django_moul.exceptions import InvalidJob
from django_moul.jobs import keys, registry
from django_moul.jobs.context import current_job
from django_moul.jobs.worker import Worker
from django_moul.models import Job
from django_moul.signals import job_discarded, node_started
from django_moul.validation import signature

# What a task can fail with. GeneratorExit is left out, since nothing may be awaited after it.
_ENDINGS = (Exception, SystemExit, KeyboardInterrupt, asyncio.CancelledError)

_node = drain.NODE  # The name of the node that this process is.
_announced: set[str] = set()  # Jobs whose failure is signalled, but not yet recorded.


class TaskWorker(Worker[..., Any]):
    """Its two parameters are the task's `args` and `kwargs`, so that a call arrives as it was."""

    def __init__(self, task: Task, **declared: Any) -> None:
        self.task = task
        self.declared = declared
        masking.declare_task(task.module_path, _positional_names(task))
        handler = self._handler()
        handler.__module__ = task.func.__module__
        handler.__qualname__ = task.func.__qualname__
        super().__init__(handler, **declared)
        self.target = task.func

    def check_secret(self, name: str, fair: str | None) -> None:
        keys.check_secret(name, fair, self.task.func, self.name)

    def secret_paths(self) -> list[list[Any]]:
        secrets = self.option("secret") or ()
        paths: list[list[Any]] = [["kwargs", name] for name in secrets]
        if secrets and hasattr(self.task.func, "__wrapped__"):
            return [*paths, ["args", [0, None]]]  # A decorator may pass them on in any order.
        for place, name in enumerate(_positional_names(self.task)):
            if name.removeprefix("*") in secrets:
                paths.append(["args", [place, None if name.startswith("*") else place + 1]])
        return paths

    def _handler(self) -> Callable[..., Any]:
        function = self.task.func
        takes_context = self.task.takes_context

        def run(args: list[Any] = [], kwargs: dict[str, Any] = {}) -> Any:  # noqa: B006
            result = self._start()
            context = [base.TaskContext(task_result=result)] if takes_context else ()
            try:
                value = _storable(function(*context, *args, **kwargs))
            except _ENDINGS as error:
                self._fail(result, error)
                raise
            self._succeed(result, value)
            return value

        async def arun(args: list[Any] = [], kwargs: dict[str, Any] = {}) -> Any:  # noqa: B006
            result = await sync_to_async(self._start)()
            context = [base.TaskContext(task_result=result)] if takes_context else ()
            try:
                value = _storable(await function(*context, *args, **kwargs))
            except _ENDINGS as error:
                if not current_job().cancelled:
                    await sync_to_async(self._fail)(result, error)
                raise
            await sync_to_async(self._succeed)(result, value)
            return value

        return arun if iscoroutinefunction(function) else run

    def _start(self) -> Result:
        """The running job as a TaskResult, read from its row only if its claim is not enough."""
        job = current_job()
        first = results.of_first_run(self.task, job, _node)
        result = first or results.of_job(self.task, Job.objects.get(pk=job.id))
        _send("task_started", result)
        return result

    def _succeed(self, result: Result, value: object) -> None:
        if not current_job().cancelled:
            ended = {"status": Status.SUCCESSFUL, "finished_at": timezone.now()}
            _send("task_finished", results.amend(result, _return_value=value, **ended))

    def _fail(self, result: Result, error: BaseException) -> None:
        """Signal a last failure now, while receivers can still see it in `sys.exc_info()`."""
        job = current_job()
        assert isinstance(job, Attempt)
        # A forked child that exits has not ended the task.
        failure = None if job.is_forked else job.final_failure(error)
        if failure is None:
            return
        result.errors.append(
            base.TaskError(exception_class_path=failure.exception, traceback=failure.traceback)
        )
        _announced.add(job.id)
        results.amend(result, status=Status.FAILED, finished_at=timezone.now())
        _send("task_finished", result)


def _positional_names(task: Task) -> list[str]:
    """The parameters that a task's stored `args` fill, in the form that `masking` takes."""
    names = [
        f"*{name}" if parameter.kind is parameter.VAR_POSITIONAL else name
        for name, parameter in signature(task.func).parameters.items()
        if parameter.kind <= parameter.VAR_POSITIONAL
    ]
    return names[1:] if task.takes_context else names


def _storable(value: object) -> object:
    """A job completes without a result that cannot be stored, but a task has to fail."""
    if value is not None:
        value = normalize_json(value)
        try:
            serialization.lenient(value)
        except ValueError as error:
            raise InvalidJob(f"The task's return value {error}.") from None
    return value


def _send(signal: str, result: Result) -> None:
    alias = result.backend
    sender = type(task_backends[alias]) if alias in task_backends.settings else None
    for signals in signal_modules():
        getattr(signals, signal).send_robust(sender, task_result=result)


@receiver(node_started)
def _remember_node(node: str, **kwargs: object) -> None:
    global _node
    _node = node


@receiver(job_discarded)
def _announce_failure(job: Job, **kwargs: object) -> None:
    """For the failures that no handler sees: a crash, a cancel, a timeout or an expiry."""
    if job.id in _announced:
        _announced.discard(job.id)
        return
    # A cancel may come from a request, which must not cause an import.
    may_import = results.META_KEY in job.meta and not job.cancelled_at
    worker = registry.find(job.worker) if may_import else registry.workers.get(job.worker)
    if isinstance(worker, TaskWorker):
        _send("task_finished", results.of_job(worker.task, job))
