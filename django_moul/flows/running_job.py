"""The steps and waits that make a job a flow."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, Literal, ParamSpec, TypeVar, overload

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.db import connections

from django_moul import serialization, validation
from django_moul.core import transitions
from django_moul.core.outcomes import Suspension
from django_moul.db import Database, database
from django_moul.exceptions import InvalidJob, JobCancelled, JobInterrupted, Suspended
from django_moul.flows import children, events, waits
from django_moul.flows.child_results import Children, check_child, check_children, wait_for_children
from django_moul.flows.emitting import Event, check_names
from django_moul.flows.step_log import StepLog, codec_of, transaction_depth
from django_moul.flows.step_writer import StepWriter
from django_moul.jobs.context import PlainJob
from django_moul.jobs.insert import Prepared
from django_moul.jobs.layers import current_scope
from django_moul.masking import Masker
from django_moul.options import Duration
from django_moul.serialization import Codec

P = ParamSpec("P")
T = TypeVar("T")

When = Literal["completed", "finished"]

_WAIT_CHECKS = {
    "until": validation.moment,
    "duration": validation.duration,
    "names": check_names,
    "timeout": validation.duration,
    "when": validation.text("completed|finished", "completed or finished"),
}


class RunningJob(PlainJob):
    """One attempt at a job, as `current_job()` returns it."""

    suspension: Suspension | None = None  # Once set, the job waits, whatever the handler does next.
    # The `transaction_depths` before the attempt began. Only drain() starts one in a transaction.
    outer_depths: Mapping[str, int] = {}
    takes_models = False
    step_writer: StepWriter | None = None
    _step_log: StepLog | None = None

    @property
    def masker(self) -> Masker:
        """It also knows the secrets in the steps' values so far."""
        masker = super().masker
        if self._step_log:
            for name, value in self._step_log.take_seen():
                masker.add_step(name, serialization.loads(value))
        return masker

    # Steps

    def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function, unless an earlier attempt has: then return what it returned."""
        if iscoroutinefunction(function):
            raise InvalidJob(f"The function of step {name!r} is async; use astep.", "step")
        _check_callable(name, function)
        _check_not_on_loop(name)
        codec = codec_of(function)
        stored = self._begin_step(name)
        if stored is None:
            with self._steps.running(name):
                stored = self._store(name, codec, function(*args, **kwargs))
        return codec.decode(stored)  # type: ignore[no-any-return]

    @overload
    async def astep(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def astep(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    async def astep(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_callable(name, function)
        codec = codec_of(function)
        stored = await sync_to_async(self._begin_step)(name)
        if stored is None:
            with self._steps.running(name):
                call = function if iscoroutinefunction(function) else sync_to_async(function)
                value = await call(*args, **kwargs)
                if inspect.isawaitable(value):
                    value = await value
                stored = await sync_to_async(self._store)(name, codec, value)
        return codec.decode(stored)

    @property
    def _steps(self) -> StepLog:
        if self._step_log is None:
            self._step_log = StepLog(self.claim, self.step_writer)
        return self._step_log

    def _begin(self, name: str) -> str | None:
        """Return the step's stored value, or None if the step is now to be taken."""
        self._stay_suspended()
        stored = self._steps.use(name)
        if stored is None and self.cancelled:
            self._steps.release(name)
            raise JobInterrupted(f"Step {name!r} did not begin: the attempt was told to stop.")
        return stored

    def _begin_step(self, name: str) -> str | None:
        stored = self._begin(name)
        if stored is None:
            # Another task's wait may be next on this thread, before the event loop has called the
            # function. If it suspended the job, the step would run, not be stored, and run again.
            self._steps.unfinished.add(name)
        return stored

    def _store(self, name: str, codec: Codec, value: object) -> str:
        try:
            stored = codec.encode(value).decode()
        except ValueError as error:
            raise InvalidJob(f"The value of step {name!r} {error}.", "step") from None
        self.saw_cancel |= self._steps.store(name, stored)
        return stored

    # Waits. Each is a step, and ends the attempt if it cannot answer yet.

    def sleep(self, name: str, until: Duration | datetime) -> None:
        """Sleep for a duration, counted from when the job first gets here, or until a time."""
        if isinstance(until, datetime):
            deadline = _checked("until", until)
        else:
            deadline = transitions.now() + timedelta(seconds=_checked("duration", until))
        self._wait(name, waits.sleep, deadline, may_share=True)

    def wait_for(
        self, step: str, names: str | Iterable[str], timeout: Duration | None = None
    ) -> Event | None:
        """Take the oldest event of these names that the job has not taken. None means timed out."""
        seconds = None if timeout is None else _checked("timeout", timeout)
        wanted = _checked("names", names)
        answer = self._wait(step, events.wait_for, current_scope(), wanted, seconds, may_share=True)
        return Event.from_json(answer)

    def run(self, name: str, job: Prepared) -> Any:
        """Enqueue a child, once, and return its result when it has completed."""

        def result(total: int) -> object:
            return children.entries(database(), self.claim, name, range(1))[0].result

        answer = self._wait(name, wait_for_children, [check_child(job)], "completed", result)
        return serialization.loads(answer)

    def run_many(self, name: str, jobs: Iterable[Prepared], when: When = "completed") -> Children:
        """Enqueue children, once, and return the id, state and result of each, in order."""
        when = _checked("when", when)
        answer = self._wait(name, wait_for_children, check_children(jobs), when, int)
        return Children(self.claim, name, serialization.loads(answer))

    async def asleep(self, name: str, until: Duration | datetime) -> None:
        await sync_to_async(self.sleep)(name, until)

    async def await_for(
        self, step: str, names: str | Iterable[str], timeout: Duration | None = None
    ) -> Event | None:
        return await sync_to_async(self.wait_for)(step, names, timeout)

    async def arun(self, name: str, job: Prepared) -> Any:
        return await sync_to_async(self.run)(name, job)

    async def arun_many(
        self, name: str, jobs: Iterable[Prepared], when: When = "completed"
    ) -> Children:
        entries = await sync_to_async(self.run_many)(name, jobs, when)
        await anext(aiter(entries), None)  # Reads the first page, so that a plain loop can use it.
        return entries

    def _wait(
        self,
        name: str,
        decide: Callable[..., str | Suspension],
        *args: Any,
        may_share: bool = False,
    ) -> str:
        def decide_on(db: Database) -> str | Suspension:
            return decide(db, self.claim, name, *args)

        self._stay_suspended()
        _check_not_on_loop(name)
        self._check_can_wait(name)
        stored = self._begin(name)
        if stored is not None:
            return stored
        try:
            answer = (
                self._steps.decide_with_others(decide_on) if may_share else decide_on(database())
            )
        except BaseException as error:
            self._steps.release(name)
            self.saw_cancel |= isinstance(error, JobCancelled)
            raise
        if isinstance(answer, Suspension):
            self.suspension = answer
            raise Suspended(name)
        return self._steps.see(name, answer)

    def _stay_suspended(self) -> None:
        """The handler has swallowed its suspension, or is in a `finally` block."""
        if self.suspension:
            raise Suspended(self.suspension.step)

    def _check_can_wait(self, name: str) -> None:
        if self._steps.unfinished:
            why = (
                f"while step {min(self._steps.unfinished)!r} is running, which would then start "
                "again. Wait in the handler itself, between steps"
            )
        elif self._steps.failed:
            why = (
                f"after the failure of step {min(self._steps.failed)!r} was caught, since the next "
                "attempt might take another branch. Catch it inside the step, and return a value"
            )
        elif self.takes_models:
            why = (
                "in a handler that takes model instances, since a row may change between its runs. "
                "Take the primary key, and read the row in a step"
            )
        elif self._is_in_transaction():
            why = (
                "inside a transaction or an atomic=True job, whose writes would be rolled back. "
                "Put the transaction in a step or a child"
            )
        else:
            return
        raise InvalidJob(f"Step {name!r} cannot wait {why}.", "step")

    def _is_in_transaction(self) -> bool:
        depths = transaction_depths()
        return any(depths[alias] > self.outer_depths.get(alias, 0) for alias in depths)


def transaction_depths() -> dict[str, int]:
    """How many transactions and savepoints this thread has open, by alias."""
    in_use = connections.all(initialized_only=True)
    return {connection.alias: transaction_depth(connection) for connection in in_use}


def _check_callable(step: str, function: object) -> None:
    if not callable(function):
        raise InvalidJob(
            f"Step {step!r} needs a function, not {function!r:.100}. Pass the function and then "
            "its arguments, without calling it.",
            "step",
        )


def _check_not_on_loop(step: str) -> None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    raise InvalidJob(
        f"Step {step!r} would block the event loop. In an async handler, await astep, asleep, "
        "await_for, arun or arun_many.",
        "step",
    )


def _checked(name: str, value: object) -> Any:
    try:
        return _WAIT_CHECKS[name](value)
    except ValueError as error:
        raise InvalidJob(f"{name} {error}, not {value!r:.100}.", name) from None
