"""One attempt's way through its job's journal.

Every run of a flow must see the same answers, and do nothing new in its past. So each call that a
handler makes is first *recalled*, and only one that has no entry may *begin*. Where the rule cannot
be kept there are two ways out. Code that no longer fits its journal is *held*, since a deploy can
mend it. A use of steps that could never be replayed is *refused*, which discards the job.
"""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple, NoReturn, TypeVar

from django_moul.core import transitions
from django_moul.core.failures import Failure
from django_moul.core.outcomes import Suspension
from django_moul.db import Database, database
from django_moul.exceptions import InvalidJob, JobInterrupted, Retry, Snooze, Suspended
from django_moul.flows import failures, journal
from django_moul.flows.holding import Held
from django_moul.flows.journal import WAITS, Entry, Kind
from django_moul.flows.storing import Along, Storage
from django_moul.flows.tasks import Tasks
from django_moul.jobs.context import PlainJob, running_step
from django_moul.masking import LONGEST_STEP_VALUE
from django_moul.watch.chunks import Stream

T = TypeVar("T")


class Failed(NamedTuple):
    entry: Entry
    error: BaseException
    is_beside: Callable[[], bool] = lambda: False  # See `Tasks.beside`.


class Request(NamedTuple):
    """A Retry or a Snooze that a step raised."""

    step: str
    error: Exception
    is_beside: Callable[[], bool]


class Replay:
    def __init__(self, job: PlainJob, storage: Storage, tasks: Tasks) -> None:
        self.job = job
        self.tasks = tasks
        self.stream = Stream(job.claim)
        self.own_queries = storage.own_queries
        self.share = storage.share
        self._storage = storage
        self._entries: list[Entry] = job.claim.journal or []

        # The past. A name may have several entries: its failures, and then its value.
        self._by_name: dict[str, list[Entry]] = defaultdict(list)
        self._patches: dict[tuple[str, str], Entry] = {}
        self._last_wait: Entry | None = None
        for entry in self._entries:
            if entry.kind == "patch":
                self._patches[entry.name, entry.value] = entry
            elif entry.kind != "cursor":  # That is no answer, and `each.py` reads it for itself.
                self._by_name[entry.name].append(entry)
            if entry.kind in WAITS:
                self._last_wait = entry
        self._end_of_past = self._entries[-1].position if self._entries else 0
        self._passed = 0  # The furthest position in the past that this run has got to.

        # The present.
        self.position = self._end_of_past  # Of the newest entry, whether it is stored yet or not.
        self.running: set[str] = set()  # The steps that have begun and not ended.
        self._positions = count(self._end_of_past + 1)
        self._used: set[str] = set()
        self._patch_calls: dict[str, int] = defaultdict(int)
        self._failed: dict[int, Failed] = {}  # By position, whether they are stored or not.
        self._unstored: list[Entry] = []  # Patches and failures, until something depends on them.
        self._lock = threading.Lock()  # Guards that list, since a handler may have threads.
        self._cancelled: set[str] = set()
        self._rolled_back: set[str] = set()
        self._raised_by_steps: list[BaseException] = []
        self._requests: dict[int, Request] = {}  # By the id of the exception.
        self._seen: deque[tuple[str, str]] = deque()  # Values that the masker has yet to read.

        # Once any of these is set the attempt ends that way, whatever the handler does next.
        self.suspension: Suspension | None = None
        self._refusal: InvalidJob | None = None
        self._ignored_request: Exception | None = None

        self.has_ended = False  # The handler has returned or raised.

    # The past

    @property
    def is_replaying(self) -> bool:
        return self._passed < self._end_of_past

    def recall(self, name: str, kind: Kind) -> Entry | None:
        """Take a name for this attempt, and return the entry that is stored for it, if any."""
        self.check(name)
        if name in self._used:
            self.refuse(f"Two steps are named {name!r}; give each its own name.")
        self._used.add(name)
        stored = self._by_name.get(name)
        entry = stored.pop(0) if stored else None
        if entry and entry.kind not in (kind, "failure"):
            self.hold(f"{name!r} is stored as {_a(entry.kind)}, and is now {_a(kind)}", name)
        return entry

    def has_entry(self, name: str) -> bool:
        return bool(self._by_name.get(name))

    def answer(self, entry: Entry, read: Callable[[Entry], T]) -> T:
        """Give the handler what an entry holds. Only a long value needs a query."""
        if entry.value == journal.LEFT_OUT:
            with self.own_queries():
                journal.read_long_values(database(), self.job.id, self._entries)
        self._pass(entry)
        if len(entry.value) <= LONGEST_STEP_VALUE:
            # A step named "card" returns a secret, but its error is none.
            self._seen.append(("" if entry.kind == "failure" else entry.name, entry.value))
        if entry.kind != "failure":
            return self.read(entry.name, lambda: read(entry))
        error = self.read(entry.name, lambda: failures.decode(entry.value, entry.types))
        self._failed[entry.position] = Failed(entry, error)
        self._used.discard(entry.name)
        raise error

    def read(self, name: str, decode: Callable[[], T]) -> T:
        try:
            return decode()
        except Exception as error:  # A dataclass's own checks may raise anything.
            self.hold(f"{name!r} cannot be read as it was stored: {error}", name)

    def is_over(self, wait: Entry) -> bool:
        """A sleep needs no stored answer. A later entry outweighs a clock that is behind."""
        if wait.kind == "sleep" and wait.deadline:
            return wait.deadline <= transitions.now() or wait.position < self._end_of_past
        return not wait.is_open

    def patched(self, name: str) -> bool:
        """True needs no write yet: until a later entry is stored, any run would find it true."""
        self.check(name)
        if running_step():
            self.refuse(f"patched({name!r}) cannot be used in a step, which later runs skip.")
        self._patch_calls[name] += 1
        number = str(self._patch_calls[name])
        if entry := self._patches.get((name, number)):
            self._pass(entry)
        elif self.is_replaying:
            return False
        else:
            self._keep(self.new(name, "patch", value=number))
        return True

    def take_seen(self) -> Iterator[tuple[str, str]]:
        """The values that the handler was given, since its errors may quote a secret from one."""
        with suppress(IndexError):  # Another of the handler's threads may be taking them too.
            while True:
                yield self._seen.popleft()

    def _pass(self, entry: Entry) -> None:
        self._passed = max(self._passed, entry.position)

    # The present

    def begin(self, name: str, kind: Kind | str) -> None:
        """Call this before doing anything that has no entry."""
        self._check_not_over()
        wait = self._last_wait
        if wait and self._passed < wait.position:
            why = f"it met {_a(kind)} named {name!r}, which is new, before its wait {wait.name!r}"
            self.hold(why, wait.name)
        if kind != "undo":  # What has been done must be undone, however the attempt ends.
            if self.job.cancelled or (self.has_ended and not running_step()):
                self._used.discard(name)
                raise JobInterrupted(f"Step {name!r} did not begin: the attempt was told to stop.")
            if cancelled := self._cancelled - {name}:
                self.refuse(
                    f"Step {name!r} cannot follow the cancelling of step {min(cancelled)!r}, which "
                    "a later run might let finish. Put the timeout inside the step."
                )
            self._check_requests(name)
        self._passed = self._end_of_past
        self.stream.go_on()

    def _check_requests(self, name: str) -> None:
        """A step that asks to run later has no answer yet, so only another try may follow it.

        Otherwise `except Exception` could refund an order that the next attempt then provisions.
        """
        for key, request in self._requests.copy().items():
            if request.step == name:
                self._requests.pop(key, None)
            elif not request.is_beside():
                self._ignored_request = request.error
                raise request.error

    async def let_others_go_first(self, name: str) -> None:
        """Stored answers come first, and a sibling's failure may be about to end the handler."""
        if self.is_replaying or self._requests or self.failures_behind(name):
            await self.tasks.in_order(math.inf)

    def failures_behind(self, name: str) -> list[Entry]:
        """The unstored failures from which the handler goes on, if it takes this step."""
        unstored = [
            self._failed[each.position] for each in self._unstored if each.kind == "failure"
        ]
        return [each.entry for each in unstored if each.entry.name != name and not each.is_beside()]

    def go_on(self, name: str) -> None:
        """Store the failures that led to a step, before that can have any effect."""
        if behind := self.failures_behind(name):
            self._store(self._take_unstored(behind), None)

    def new(self, name: str, kind: Kind, **columns: Any) -> Entry:
        """An entry that follows all others. It is finished now, unless it is a wait."""
        columns["started_at" if kind in WAITS else "finished_at"] = transitions.now()
        position = next(self._positions)
        self.position = max(self.position, position)
        return Entry(self.job.id, position, name, kind, **columns)

    def store(self, entry: Entry, along: Along | None = None) -> None:
        """A wait goes on from every failure. Anything else goes with its own earlier tries."""
        is_wait = entry.kind in WAITS
        earlier = [each for each in self._unstored if is_wait or each.name == entry.name]
        self._store([*self._take_unstored(earlier), entry], along)
        self._cancelled.discard(entry.name)

    def note_raised(self, name: str, error: BaseException) -> None:
        """Nothing was stored under this name, so the attempt may try it again."""
        self._used.discard(name)
        self.stream.note_failed(name)
        self._raised_by_steps += failures.leaves(error)
        if self.fault or self.job.is_stopping:
            return
        if failures.is_failure(error):
            entry = self.new(name, "failure")
            self._failed[entry.position] = Failed(entry, error, self.tasks.beside(error))
            self._keep(entry)
        elif isinstance(error, Exception) and failures.asks_for_later(error):
            self._requests[id(error)] = Request(name, error, self.tasks.beside(error))

    def note_cancelled(self, name: str) -> None:
        self._cancelled.add(name)

    def _keep(self, entry: Entry) -> None:
        with self._lock:
            self._unstored.append(entry)

    def _take_unstored(self, wanted: list[Entry]) -> list[Entry]:
        """Those of the wanted entries that no other thread has taken, and every patch."""
        if not self._unstored:
            return []
        with self._lock:
            taken = [each for each in self._unstored if each.kind == "patch" or each in wanted]
            self._unstored = [each for each in self._unstored if each not in taken]
        for entry in taken:
            if entry.kind == "failure":
                error = self._failed[entry.position].error
                masker = self.job.masker
                entry.value, entry.types = failures.encode(error)
                entry.error = masker.error_line(Failure.of(error, "", masker).line)[:255]
        return taken

    def _store(self, entries: list[Entry], along: Along | None) -> None:
        try:
            if self.stream.has_sent:  # No later run would send what came before an entry.
                with self.own_queries():
                    self.stream.flush()
            self._storage.store(entries, along)
        except BaseException:
            self._put_back(entries)
            raise

    def _put_back(self, entries: list[Entry]) -> None:
        """The handler has had these answers, so they are still to be stored."""
        for entry in entries:
            if entry.kind in ("patch", "failure"):
                self._keep(entry)

    def _note_rollbacks(self) -> None:
        if entries := self._storage.take_rolled_back():
            self._put_back(entries)
            names = {entry.name for entry in entries if entry.kind not in ("patch", "failure")}
            self._used -= names
            self._rolled_back |= names

    # Ending the attempt

    def check(self, name: str) -> None:
        """Every call of the handler's starts here."""
        self._check_not_over()
        try:
            journal.NAME(name)
        except ValueError as error:
            self.refuse(f"step {error}, not {name!r:.100}.")
        self._note_rollbacks()

    def check_can_stop(self, name: str, verb: str = "wait") -> None:
        """Refuse where running again from the top would go wrong."""
        self.check(name)
        if running := self.running.copy():
            why = (
                f"while step {min(running)!r} is running, which would then start again. "
                f"{verb.capitalize()} in the handler itself, between steps"
            )
        elif self._storage.open_transactions():
            why = (
                "inside a transaction or an atomic=True job, whose writes would be rolled back. "
                "Put the transaction in a step or a child"
            )
        elif self._rolled_back and verb == "wait":
            why = (
                f"after step {min(self._rolled_back)!r} was rolled back, which a later run would "
                "take again. Put the transaction inside the step"
            )
        else:
            return
        subject = f"Step {name!r}" if verb == "wait" else "The job"
        self.refuse(f"{subject} cannot {verb} {why}.")

    def take_all_unstored(self) -> list[Entry]:
        """For a wait that is recorded with the attempt's outcome."""
        return self._take_unstored(self._unstored.copy())

    def suspend(self, suspension: Suspension) -> NoReturn:
        self._check_not_over()
        self.suspension = suspension
        raise Suspended(suspension.step)

    def hold(self, why: str, from_step: str) -> NoReturn:
        self.suspend(Held.because(why, from_step, self.job.masker))

    def refuse(self, error: str | InvalidJob) -> NoReturn:
        self.suspension = None
        self._refusal = self._refusal or (
            InvalidJob(error, "step") if isinstance(error, str) else error
        )
        raise self._refusal from None

    @property
    def fault(self) -> Exception | None:
        """What the attempt fails with, even if the handler has caught it."""
        return self._refusal or self._storage.error or self._ignored_request

    def _check_not_over(self) -> None:
        """The handler may have swallowed the exception, or be in a `finally` block."""
        if self.fault:
            raise self.fault
        if self.suspension:
            raise Suspended(self.suspension.step)

    def is_beyond_retry(self, error: BaseException) -> bool:
        """Whether any later attempt would end with this exception too."""
        parts = [error, *failures.leaves(error)]
        return any(part is self._refusal or self._stored_as(part) for part in parts)

    def hold_for_lost_attribute(self, error: BaseException) -> None:
        """Hold a flow that read what a stored failure lacks, such as an HTTP error's response.

        Its first run found the attribute, and went on. Retries would end by undoing all of that.
        """
        for part in failures.leaves(error):
            if isinstance(part, AttributeError) and isinstance(part.obj, BaseException):
                failure = self._stored_as(part.obj)
                if failure and failure.position <= self._end_of_past:
                    self.suspend(Held.for_lost_attribute(part.name, failure.name, self.job.masker))

    def failure_to_forget(self, error: BaseException) -> Entry | None:
        """The stored failure that the handler means to try again, by raising Retry or Snooze."""
        if self.suspension or self.job.is_stopping:
            return None
        for request in failures.leaves(error):
            is_own = not any(request is raised for raised in self._raised_by_steps)
            if is_own and isinstance(request, Retry | Snooze):
                for reason in failures.reasons_for(request):
                    if failure := self._stored_as(reason):
                        return failure
        return None

    def forget(self, failure: Entry) -> None:
        """Forget a failure and what followed it, unless the flow has waited since."""

        def delete(db: Database) -> None:
            sql = """SELECT id, kind FROM moul_step WHERE job_id = ? AND position >= ?
                ORDER BY position"""
            rows = db.rows(sql, self.job.id, failure.position)
            if rows and not any(kind in WAITS for _, kind in rows):
                journal.forget(db, self.job.id, rows[0][0])

        if not self._storage.open_transactions():  # Otherwise all is about to be rolled back.
            self._storage.store([], delete)

    def _stored_as(self, error: BaseException) -> Entry | None:
        self._note_rollbacks()
        entries = [failed.entry for failed in self._failed.values() if failed.error is error]
        return next((entry for entry in entries if entry not in self._unstored), None)


def _a(kind: str) -> str:
    names = {
        "event": "a wait for an event",
        "children": "a wait for children",
        "each": "a call of each()",
    }
    return names.get(kind) or f"{'an' if kind in ('enqueue', 'undo') else 'a'} {kind}"
