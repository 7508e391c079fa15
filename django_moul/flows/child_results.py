"""A handler's children: what it may give to `run_many`, and what it gets back."""

import pickle
from collections.abc import AsyncIterator, Iterable, Sequence
from itertools import chain, islice
from tempfile import SpooledTemporaryFile
from typing import Any, NoReturn, overload

from asgiref.sync import sync_to_async
from msgspec.structs import replace

from django_moul import serialization, signals
from django_moul.db import Database, chunks, database
from django_moul.exceptions import ChildFailed, InvalidJob, JobCancelled
from django_moul.flows import children, values
from django_moul.flows.children import ChildrenWait, Ending
from django_moul.flows.journal import Entry
from django_moul.flows.replay import Replay
from django_moul.jobs import registry
from django_moul.jobs.enqueue import CHUNK_BYTES, enqueue_within
from django_moul.jobs.insert import Prepared
from django_moul.jobs.layers import finished, is_on_event_loop, traced, tracers
from django_moul.rules.after import Upstream
from django_moul.serialization import PLAIN, Codec

PAGE = 500  # Entries held in memory at a time.
MAX_IN_OUTCOME = 200  # More children, or longer arguments, would hold up other jobs' outcomes.
MAX_CHARACTERS_IN_OUTCOME = 2**16
MAX_IN_SHARED_READ = 50  # More children would hold up other jobs' steps.


def check_prepared(job: object) -> Prepared:
    if not isinstance(job, Prepared):
        raise InvalidJob(f"The job must be what a worker's prepare() returns, not {job!r:.100}.")
    return finished(job)


def start(replay: Replay, wait: Entry, jobs: Iterable[Prepared]) -> ChildrenWait | None:
    """Begin a new wait. None means that there is nothing to wait for."""
    if isinstance(jobs, str) or not isinstance(jobs, Iterable):
        raise InvalidJob(f"run_many takes a list or generator of jobs, not {jobs!r:.100}.")
    lane = replay.job.claim.lane
    made = (replace(job, lane=job.lane or lane) for job in map(check_prepared, jobs))
    first = list(islice(made, MAX_IN_OUTCOME + 1))
    if not _fit_in_outcome(first):
        _enqueue_now(replay, wait, chain(first, made))
        return ChildrenWait(wait.name, wait, [], [])
    _describe(wait, len(first), {job.template.worker for job in first})
    return (
        ChildrenWait(wait.name, wait, [*replay.take_all_unstored(), wait], first) if first else None
    )


def _fit_in_outcome(jobs: list[Prepared]) -> bool:
    """Whether a node can store these jobs with no refusal, merge or call of the project's code."""
    return not jobs or (
        len(jobs) <= MAX_IN_OUTCOME
        and sum(len(job.args) for job in jobs) <= MAX_CHARACTERS_IN_OUTCOME
        and not any(
            job.unique_key or job.template.id or job.template.after is not None for job in jobs
        )
        and not (signals.job_enqueued.receivers or tracers())
    )


def _enqueue_now(replay: Replay, wait: Entry, jobs: Iterable[Prepared]) -> None:
    """The project's generator, middleware and receivers all run outside the transaction."""
    sizes: list[int] = []
    workers = set()

    def enqueue(db: Database) -> None:
        if replay.job.saw_cancel:
            raise JobCancelled("Cancelled.")
        children.close_upstream(db, [wait.job_id])
        total = 0
        for size in sizes:
            chunk: list[Prepared] = pickle.load(file)
            children.refuse_cycle(
                db, wait.job_id, {id for job in chunk for id in job.template.after or ()}
            )
            ids = enqueue_within(db, map(sending.with_trace, chunk))
            sending.ids += ids
            # The new jobs are not committed and the merged ones are locked, so none has finished.
            db.update(ids, watched=True)
            children.link(db, ((wait, *child) for child in enumerate(ids, total)))
            total += size

    # There may be millions, so they overflow to a temporary file.
    with SpooledTemporaryFile(CHUNK_BYTES) as file:
        for chunk in chunks(jobs):
            pickle.dump(chunk, file)
            sizes.append(len(chunk))
            workers |= {job.template.worker for job in chunk}
        file.seek(0)
        _describe(wait, sum(sizes), workers)
        with traced() as sending:
            replay.store(wait, enqueue)


def _describe(wait: Entry, count: int, workers: set[str]) -> None:
    wait.children = count
    wait.types = serialization.dumps({name: values.outline(_codec(name)) for name in workers})


def _codec(worker: str | None) -> Codec:
    found = worker and registry.find(worker)
    return values.codec_of(found.target) if found else PLAIN


def _decode(wait: Entry, worker: str | None, result: str) -> Any:
    if wait.types is None:  # Version 0.2.0 gave this answer as plain JSON.
        return serialization.loads(result)
    outline = serialization.loads(wait.types).get(worker)
    return values.decode_outlined(_codec(worker), result, outline)


def only_result(wait: Entry, job: Prepared) -> Any:
    """What `run` returns, or the exception that it raises."""
    if wait.children != 1:
        raise ValueError(f"it has {wait.children} children")
    if wait.error:
        return ChildFailed(serialization.loads(wait.value), wait.error)
    worker = next(iter(serialization.loads(wait.types or "{}")), job.template.worker)
    return _decode(wait, worker, wait.value)


class Child(Upstream):
    """It unpacks as `id, state, result`. `error` says why a child has no result."""

    error: str | None = None


class _ChildWithLostResult(Child):
    def _refuse(self, *args: object) -> NoReturn:
        raise ChildFailed(self.id, self.error or "")

    result = property(_refuse)
    __iter__ = __getitem__ = _refuse


class Children(Sequence[Child]):
    """Each child of a wait, in order, read from the database as needed."""

    def __init__(self, replay: Replay, wait: Entry) -> None:
        self._replay = replay
        self._wait = wait
        self._length = wait.children or 0
        self._page: tuple[range, list[Child]] = (range(0), [])  # Indexes, and their entries.

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<{self._length} children of step {self._wait.name!r}>"

    @overload
    def __getitem__(self, index: int) -> Child: ...
    @overload
    def __getitem__(self, index: slice) -> list[Child]: ...
    def __getitem__(self, index: int | slice) -> Child | list[Child]:
        if isinstance(index, slice):
            return [self[each] for each in range(self._length)[index]]
        if not -self._length <= index < self._length:
            raise IndexError(f"Step {self._wait.name!r} has {self._length} children.")
        index %= self._length
        indexes, entries = self._page
        if index not in indexes:
            indexes, entries = self._page = self._read_page(index)
        return entries[index - indexes.start]

    async def __aiter__(self) -> AsyncIterator[Child]:
        for index in range(self._length):
            if index in self._page[0]:
                yield self[index]
            else:
                yield await sync_to_async(self.__getitem__)(index)

    def _read_page(self, index: int) -> tuple[range, list[Child]]:
        if is_on_event_loop():
            self._replay.refuse(f"Async code must read more than {PAGE} children with `async for`.")
        start = index - index % PAGE
        indexes = range(start, start + PAGE)
        endings = self._endings(indexes)
        return indexes, self._replay.read(self._wait.name, lambda: [*map(self._child, endings)])

    def _endings(self, indexes: range) -> list[Ending]:
        is_few = self._length <= MAX_IN_SHARED_READ
        if is_few and (shared := self._replay.share(children.first_endings, self._wait)):
            return shared
        with self._replay.own_queries():
            return children.endings(database(), self._wait.job_id, self._wait.name, indexes)

    def _child(self, ending: Ending) -> Child:
        result = ending.result and _decode(self._wait, ending.worker, ending.result)
        kind = _ChildWithLostResult if ending.error and ending.state == "completed" else Child
        child = kind(ending.id, ending.state, result)
        child.error = ending.error
        return child
