"""What one attempt knows of its job's steps."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from django_moul import compat, validation
from django_moul.core.outcomes import Claim, Suspension
from django_moul.db import database
from django_moul.exceptions import InvalidJob
from django_moul.flows import steps, waits
from django_moul.flows.step_writer import StepWriter
from django_moul.jobs.arguments import result_codec
from django_moul.masking import LONGEST_STEP_VALUE
from django_moul.serialization import Codec

NAME = validation.text(
    r"(?!\s)[^\0\ud800-\udfff]{1,190}(?<!\s)",
    "a name of up to 190 characters, with no NUL and no space at either end",
)

_codecs = WeakKeyDictionary[FunctionType, Codec]()


def transaction_depth(connection: Any) -> int:
    """0 in autocommit, 1 in a transaction, and one more for each `atomic()` block within that."""
    if connection.connection is None or connection.autocommit:
        return 0
    return 1 + len(compat.savepoints(connection))


def codec_of(function: Callable[..., Any]) -> Codec:
    """What carries a step's value. Reading the annotation takes longer than storing the step."""
    if type(function) is not FunctionType:
        return result_codec(function)
    codec = _codecs.get(function)
    if codec is None:
        codec = _codecs[function] = result_codec(function)
    return codec


class StepLog:
    def __init__(self, claim: Claim, writer: StepWriter | None) -> None:
        self._claim = claim
        self._writer = writer
        self._stored = claim.steps  # The values from earlier attempts, once they have been read.
        self._used: set[str] = set()
        self._seen = deque[tuple[str, str]]()  # Values that the masker has yet to read.
        self.unfinished: set[str] = set()  # The steps that have begun and are not yet stored.
        self.failed: set[str] = set()  # The steps that raised, and have not succeeded since.

    def use(self, name: str) -> str | None:
        """Take a name for this attempt, and return the value stored under it, if there is one."""
        validation.clean({"step": name or ""}, {"step": NAME}, "option")
        if name in self._used:
            raise InvalidJob(f"Two steps are named {name!r}; give each its own name.", "step")
        if self._stored is None:
            self._stored = steps.stored(database(), self._claim)
        self._used.add(name)
        value = self._stored.pop(name, None)
        return value and self.see(name, value)

    def see(self, name: str, value: str) -> str:
        """Note a value that the handler is given, since its errors may quote a secret from it."""
        if len(value) <= LONGEST_STEP_VALUE:
            self._seen.append((name, value))
        return value

    def take_seen(self) -> Iterator[tuple[str, str]]:
        with suppress(IndexError):  # Another of the handler's threads may be taking them too.
            while True:
                yield self._seen.popleft()

    @contextmanager
    def running(self, name: str) -> Iterator[None]:
        """Wraps the call of an unfinished step's function and the storing of its value."""
        try:
            yield
        except BaseException:
            self.failed.add(name)
            self.release(name)
            raise
        else:
            self.failed.discard(name)
        finally:
            self.unfinished.remove(name)

    def store(self, name: str, value: str) -> bool:
        """Store a step's value, and return whether the job has been cancelled meanwhile."""
        db = database()
        step = steps.NewStep(self._claim, name, self.see(name, value))
        # Inside a transaction, a step commits or rolls back with the handler's own writes.
        writer = None if transaction_depth(db.connection) else self._writer
        if writer and writer.store(step):
            return False
        return steps.record(db, step)

    def decide_with_others(self, decide: waits.Decider) -> waits.Answer | Suspension:
        """Decide a wait that runs none of the project's code, so that any thread may do it."""
        db = database()
        # Servers share commits by themselves, and one thread would put their round trips in a row.
        may_share = db.has_one_writer and not transaction_depth(db.connection)
        decision = self._writer.decide(decide) if self._writer and may_share else None
        return decide(db) if decision is None else decision

    def release(self, name: str) -> None:
        """Nothing was stored under this name, so the attempt may try it again."""
        self._used.discard(name)
