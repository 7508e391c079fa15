"""The steps and waits that make a job a flow."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Literal, NoReturn, ParamSpec, TypeVar, cast, overload

from asgiref.sync import iscoroutinefunction
from django.db.models import Manager, Model, QuerySet
from django.utils.functional import cached_property

from django_moul import runtime, serialization, validation
from django_moul.core import transitions
from django_moul.core.outcomes import Suspension
from django_moul.db import database
from django_moul.exceptions import ChildFailed, InvalidJob
from django_moul.flows import child_results, events, failures, journal, undo, values
from django_moul.flows.child_results import Children, check_prepared
from django_moul.flows.children import ChildrenWait
from django_moul.flows.each import DEFAULT_SIZE, Walk
from django_moul.flows.emitting import Event, check_names
from django_moul.flows.inbox import Inbox
from django_moul.flows.journal import Entry, Kind
from django_moul.flows.replay import Replay
from django_moul.flows.runs import Restart
from django_moul.flows.step_writer import StepWriter
from django_moul.flows.steps import Step, on_thread
from django_moul.flows.storing import Storage
from django_moul.flows.tasks import Tasks
from django_moul.flows.waits import Sleep, Wait
from django_moul.jobs import after_default, registry
from django_moul.jobs.context import PlainJob, running_step
from django_moul.jobs.enqueue import enqueue_one
from django_moul.jobs.insert import Prepared
from django_moul.jobs.layers import current_scope, is_on_event_loop
from django_moul.masking import Masker
from django_moul.options import Duration
from django_moul.watch import chunks

P = ParamSpec("P")
T = TypeVar("T")
M = TypeVar("M", bound=Model)

When = Literal["completed", "finished"]
Until = Duration | datetime  # How long, or until when.

POLL_SECONDS = 0.005  # Between looks at the steps that outlast their handler.

_WHEN = validation.text("completed|finished", "completed or finished")


class RunningJob(PlainJob):
    """One attempt at a job, as `current_job()` returns it.

    The `name` of a step or a wait has up to 190 characters, and stands for one call in the job's
    life. An async handler awaits the methods whose names begin with `a`.
    """

    # The `transaction_depths` before the attempt began. Only drain() starts one in a transaction.
    outer_depths: Mapping[str, int] = {}
    step_writer: StepWriter | None = None
    handler_task_id = 0  # Holding an async handler's task itself would make a cycle.
    takes_models = False
    is_flow = False  # It has used its journal.
    _replay: Replay

    @property
    def replay(self) -> Replay:
        if not self.is_flow:
            storage = Storage(self, self.step_writer, self.outer_depths)
            replay = Replay(self, storage, Tasks(self.handler_task_id))
            # setdefault is atomic, and two of the handler's threads may both be here.
            vars(self).setdefault("_replay", replay)
            self.is_flow = True
        return self._replay

    @cached_property
    def _inbox(self) -> Inbox:
        return Inbox(self.id, self.run_id != self.id, self.step_writer)

    @property
    def run_id(self) -> str:
        """The job's id, until it restarts or is retried from a step. It is new after each."""
        return self.claim.run_id or self.id

    @property
    def masker(self) -> Masker:
        """It also knows the secrets in the steps' values so far."""
        masker = super().masker
        if self.is_flow:
            for name, value in self.replay.take_seen():
                masker.add_step(name, serialization.loads(value))
        return masker

    # Steps

    def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function and store its value. A later run gets that value without the call."""
        if iscoroutinefunction(function):
            self.replay.refuse(f"The function of step {name!r} is async; use astep.")
        step = self._step(name, function)
        self._check_not_on_loop(name)
        return step.take(partial(function, *args, **kwargs))  # type: ignore[no-any-return]

    @overload
    async def astep(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def astep(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    async def astep(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """As `step`, for async code. The function may be sync or async."""
        step = self._step(name, function)
        call = partial(function, *args, **kwargs)
        return await step.atake(call, iscoroutinefunction(function))

    def _step(self, name: str, function: Callable[..., Any]) -> Step:
        if not callable(function):
            self.replay.refuse(
                f"Step {name!r} needs a function, not {function!r:.100}. Pass the function and "
                "then its arguments, without calling it."
            )
        return Step(self.replay, name, values.codec_of(function))

    def each(
        self,
        name: str,
        queryset: QuerySet[M] | Manager[M],
        function: Callable[[M], object],
        size: int = DEFAULT_SIZE,
    ) -> int:
        """Call a function for each row, making its writes exactly once, and count the rows."""
        self._check_not_on_loop(name)
        self.replay.check_can_stop(name, "walk rows")
        walk = self._refusing(Walk, self.replay, name, queryset, function, size)
        count: int = Step(self.replay, name, serialization.PLAIN, "each").take(walk.run)
        return count

    async def aeach(
        self,
        name: str,
        queryset: QuerySet[M] | Manager[M],
        function: Callable[[M], object],
        size: int = DEFAULT_SIZE,
    ) -> int:
        """As `each`, for async code. The function is still sync: it runs in a transaction."""
        return await self._as_async_step(self.each, name, queryset, function, size)

    def enqueue(self, name: str, job: Prepared) -> str:
        """Enqueue a job exactly once, and return its id. It is not a child, and is not awaited."""
        self._check_not_on_loop(name)
        job = self._refusing(check_prepared, job)

        def enqueue() -> str:
            return str(enqueue_one(job).id)

        db = database()
        step = Step(self.replay, name, serialization.PLAIN, "enqueue")
        if self.replay.has_entry(name) or after_default.must_wait(db):
            return cast(str, step.take(enqueue))
        with self.replay.own_queries(), db.transaction():  # The job and its entry commit together.
            return cast(str, step.take(enqueue))

    def undo(self, name: str, job: Prepared) -> None:
        """Store a job that runs if this one is discarded. Undos run in turn, newest first."""
        self._check_not_on_loop(name)
        replay = self.replay
        prepared = self._refusing(lambda: undo.encode(check_prepared(job)))
        if entry := replay.recall(name, "undo"):
            replay.answer(entry, lambda entry: None)
        else:
            replay.begin(name, "undo")
            if not replay.has_ended:  # If it has, the handler has let its failures through.
                replay.go_on(name)
            entry = replay.new(name, "undo", prepared=prepared)
            replay.store(entry, lambda db: db.update([self.id], watched=True))

    async def aenqueue(self, name: str, job: Prepared) -> str:
        """As `enqueue`, for async code."""
        return await self._as_async_step(self.enqueue, name, job)

    async def aundo(self, name: str, job: Prepared) -> None:
        """As `undo`, for async code."""
        await self._as_async_step(self.undo, name, job)

    async def _as_async_step(self, method: Callable[..., T], name: str, *args: Any) -> T:
        """Call a sync method, which is to be a step among those of the handler's other tasks."""
        self.replay.tasks.enter()
        if not self.replay.has_entry(name):
            await self.replay.let_others_go_first(name)
        return await on_thread(method, name, *args)

    # These never block an event loop, so async code calls them as they are.

    def stream(self, chunk: object) -> None:
        """Send any JSON to those who watch the job. It is withdrawn if its work runs again."""
        value, step, replay = chunks.encode(chunk), running_step(), self.replay
        if step or not replay.is_replaying:
            sent = chunks.Chunk(value, step.name if step else None, replay.position)
            with replay.own_queries():
                replay.stream.send(sent)

    def patched(self, name: str) -> bool:
        """False in the part of its life that this job lived before the change, and true after."""
        return self.replay.patched(name)

    def restart(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        """End the attempt, and start this job afresh with these arguments and an empty journal."""
        self.replay.check_can_stop("restart", "restart")
        self.replay.begin("restart", "restart")
        job = self._refusing(partial(registry.get(self.worker).prepare, *args, **kwargs))
        self.replay.suspend(Restart("restart", self.id, job.args))

    # Waits. Each ends the attempt if it cannot answer yet.

    def sleep(self, name: str, until: Until) -> None:
        """Sleep for a duration, counted from when the job first gets here, or until a time."""

        def decide(entry: Entry, is_new: bool) -> Wait | None:
            if is_new:
                entry.deadline = _deadline("duration", until, entry)
            if entry.deadline and entry.deadline <= transitions.now():
                return None
            return Sleep(name, entry, self._to_record(entry, is_new))

        self._wait(name, "sleep", decide, lambda entry: None)

    @overload
    def wait_for(self, step: str, names: str | Iterable[str], timeout: None = None) -> Event: ...
    @overload
    def wait_for(
        self, step: str, names: str | Iterable[str], timeout: Until | None
    ) -> Event | None: ...
    def wait_for(
        self, step: str, names: str | Iterable[str], timeout: Until | None = None
    ) -> Event | None:
        """Take the oldest event of these names that the job has not taken. None means timed out."""

        def decide(entry: Entry, is_new: bool) -> Wait | None:
            wanted = _checked("names", check_names, names)
            entry.scope, entry.event_names = current_scope(), serialization.dumps(wanted)
            if is_new and timeout is not None:
                entry.deadline = _deadline("timeout", timeout, entry)
            topics = [events.digest(entry.scope, name) for name in wanted]
            subscriptions = self._inbox.subscribe(topics, entry)
            if is_new:  # A node answers a wait that is stored.
                if event := self._inbox.take(topics, entry):
                    entry.value, entry.event_id = event.as_answer, event.id
                    return None
                if entry.deadline and entry.started_at and entry.deadline <= entry.started_at:
                    return None
            return events.EventWait(step, entry, self._to_record(entry, is_new), subscriptions)

        return self._wait(step, "event", decide, lambda entry: Event.from_json(entry.value))

    @overload
    def run(
        self, name: str, job: Prepared[Coroutine[Any, Any, T]], when: When = "completed"
    ) -> T: ...
    @overload
    def run(self, name: str, job: Prepared[T], when: When = "completed") -> T: ...
    def run(self, name: str, job: Prepared, when: When = "completed") -> Any:
        """Enqueue a child, once, wait for it, and return its result.

        While the child is discarded the wait goes on. With `when="finished"` it raises ChildFailed
        instead.
        """
        decide = partial(self._decide_on_children, [job], when)
        result = self._wait(
            name, "children", decide, lambda entry: child_results.only_result(entry, job)
        )
        if isinstance(result, ChildFailed):
            raise result
        return result

    def run_many(self, name: str, jobs: Iterable[Prepared], when: When = "completed") -> Children:
        """Enqueue children, once, and wait for all of them.

        Returns a sequence with the `id`, `state`, `result` and `error` of each, in order. With
        `when="finished"`, a child that is discarded or deleted does not hold up the wait.
        """
        decide = partial(self._decide_on_children, jobs, when)
        return self._wait(name, "children", decide, partial(Children, self.replay))

    def _decide_on_children(
        self, jobs: Iterable[Prepared], when: When, entry: Entry, is_new: bool
    ) -> Wait | None:
        entry.run_when = _checked("when", _WHEN, when)
        if is_new:
            return child_results.start(self.replay, entry, jobs)
        return ChildrenWait(entry.name, entry, self._to_record(entry, is_new), [])

    async def asleep(self, name: str, until: Until) -> None:
        """As `sleep`, for async code."""
        await self._await("sleep", name, partial(self.sleep, name, until))

    @overload
    async def await_for(
        self, step: str, names: str | Iterable[str], timeout: None = None
    ) -> Event: ...
    @overload
    async def await_for(
        self, step: str, names: str | Iterable[str], timeout: Until | None
    ) -> Event | None: ...
    async def await_for(
        self, step: str, names: str | Iterable[str], timeout: Until | None = None
    ) -> Event | None:
        """As `wait_for`, for async code."""
        return await self._await("event", step, lambda: self.wait_for(step, names, timeout))

    @overload
    async def arun(
        self, name: str, job: Prepared[Coroutine[Any, Any, T]], when: When = "completed"
    ) -> T: ...
    @overload
    async def arun(self, name: str, job: Prepared[T], when: When = "completed") -> T: ...
    async def arun(self, name: str, job: Prepared, when: When = "completed") -> Any:
        """As `run`, for async code."""
        return await self._await("children", name, lambda: self.run(name, job, when))

    async def arun_many(
        self, name: str, jobs: Iterable[Prepared], when: When = "completed"
    ) -> Children:
        """As `run_many`, for async code. Read more than 500 children with `async for`."""
        entries = await self._await("children", name, partial(self.run_many, name, jobs, when))
        await anext(aiter(entries), None)  # Reads the first page, so that a plain loop can use it.
        return entries

    def _wait(
        self,
        name: str,
        kind: Kind,
        decide: Callable[[Entry, bool], Wait | None],
        read: Callable[[Entry], T],
    ) -> T:
        """`decide` is told whether the wait is new. None means that it has answered it."""
        replay = self.replay
        self._check_not_on_loop(name)
        replay.check_can_stop(name)
        if self.takes_models:
            replay.refuse(
                f"Step {name!r} cannot wait in a handler that takes model instances, since a row "
                "may change between its runs. Take the primary key, and read the row in a step."
            )
        stored = replay.recall(name, kind)
        if stored and replay.is_over(stored):
            return replay.answer(stored, read)
        if not stored:
            replay.begin(name, kind)
        entry = stored or replay.new(name, kind)
        try:
            with replay.own_queries():
                wait = self._refusing(decide, entry, not stored)
        except Exception as error:  # The handler may go on from what its generator of jobs raises.
            replay.note_raised(name, error)
            raise
        if wait:
            replay.suspend(wait)
        if not stored:
            entry.finished_at = transitions.now()
            has_counted = self.attempt != 1 or self.claim.expires
            replay.store(
                entry,
                partial(journal.count_attempts_afresh, job=self.claim) if has_counted else None,
            )
        return replay.answer(entry, read)

    def _to_record(self, wait: Entry, is_new: bool) -> list[Entry]:
        return [*self.replay.take_all_unstored(), wait] if is_new else []

    async def _await(self, kind: Kind, name: str, wait: Callable[[], T]) -> T:
        """A job is in one wait at a time. Children that run in turn only take longer."""
        tasks = self.replay.tasks
        if tasks.waits and {kind, *tasks.waits} != {"children"}:
            self.replay.refuse(
                f"Step {name!r} cannot wait beside another wait. To wait for the first of several "
                "things, give wait_for several names and a timeout."
            )
        tasks.waits.append(kind)
        try:
            async with tasks.one_wait:
                return await on_thread(wait)
        finally:
            tasks.waits.remove(kind)

    def _refusing(self, function: Callable[..., T], *args: Any) -> T:
        try:
            return function(*args)
        except InvalidJob as error:
            self.replay.refuse(error)

    def _check_not_on_loop(self, step: str) -> None:
        if is_on_event_loop():
            self.replay.refuse(
                f"Step {step!r} would block the event loop. In an async handler, await astep, "
                "asleep, await_for, arun, arun_many, aeach, aenqueue or aundo."
            )

    # For the engine, once the handler has ended. `error` is what it raised.

    @property
    def suspension(self) -> Suspension | None:
        return self.replay.suspension if self.is_flow else None

    def wind_up(self, error: BaseException | None) -> None:
        """Let the steps that are running finish. Raises if the attempt must end in another way."""
        self.replay.has_ended = True
        while self.replay.running and not self.is_stopping:
            time.sleep(POLL_SECONDS)
        self.replay.stream.flush()
        if failure := self._conclude(error):
            self.replay.forget(failure)

    async def awind_up(self, error: BaseException | None) -> None:
        self.replay.has_ended = True
        while self.replay.running and not self.is_stopping:
            await asyncio.sleep(POLL_SECONDS)
        if self.replay.stream.has_sent:
            await runtime.protect_from_cancel(self.replay.stream.aflush)
        if failure := self._conclude(error):
            await on_thread(self.replay.forget, failure)

    def _conclude(self, error: BaseException | None) -> Entry | None:
        fault = self.replay.fault
        if fault and fault is not error:
            raise fault
        if error is None:
            return None
        self.replay.hold_for_lost_attribute(error)
        return self.replay.failure_to_forget(error)

    def is_beyond_retry(self, error: BaseException) -> bool:
        """Whether every later attempt would end with this exception too."""
        if not self.is_flow:
            return False
        is_answer = any(isinstance(part, ChildFailed) for part in failures.leaves(error))
        return is_answer or self.replay.is_beyond_retry(error)


def _deadline(name: str, limit: Until, wait: Entry) -> datetime:
    """A negative duration is none, so that `due - now()` works."""
    assert wait.started_at
    if isinstance(limit, datetime):
        return _checked("until" if name == "duration" else name, validation.moment, limit)
    seconds = limit.total_seconds() if isinstance(limit, timedelta) else limit
    is_negative = isinstance(seconds, int | float) and seconds < 0
    return wait.started_at + timedelta(
        seconds=0 if is_negative else _checked(name, validation.duration, limit)
    )


def _checked(name: str, check: Callable[[Any], T], value: object) -> T:
    try:
        return check(value)
    except ValueError as error:
        raise InvalidJob(f"{name} {error}, not {value!r:.100}.", name) from None
