"""A handler's children: what it may give to `run_many`, and what it gets back."""

import asyncio
import pickle
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from tempfile import SpooledTemporaryFile
from typing import overload

from asgiref.sync import sync_to_async

from django_moul.core.outcomes import Claim, Suspension
from django_moul.db import Database, chunks, database
from django_moul.exceptions import InvalidJob
from django_moul.flows import children, waits
from django_moul.flows.waits import Answer
from django_moul.jobs.enqueue import CHUNK_BYTES, enqueue_within
from django_moul.jobs.insert import Prepared
from django_moul.jobs.layers import finished, traced
from django_moul.rules.after import Upstream

PAGE = 500  # Entries held in memory at a time.


def check_child(job: object) -> Prepared:
    if not isinstance(job, Prepared):
        raise InvalidJob(f"A child is what a worker's prepare() returns, not {job!r:.100}.")
    return finished(job)


def check_children(jobs: Iterable[Prepared]) -> Iterator[Prepared]:
    """This is lazy, so that a later attempt, which has no need of the jobs, does not make them."""
    if isinstance(jobs, str) or not isinstance(jobs, Iterable):
        raise InvalidJob(f"run_many takes a list or generator of jobs, not {jobs!r:.100}.")
    yield from map(check_child, jobs)


def wait_for_children(
    db: Database,
    job: Claim,
    step: str,
    jobs: Iterable[Prepared],
    when: str,
    answer_of: Callable[[int], object],
) -> Answer | Suspension:
    """The project's generator, middleware and receivers all run outside the wait's transaction."""
    if waits.is_reached(db, job, step):
        return children.wait_for(db, job, step, (), lambda none: [], when, answer_of)
    with _spooled(jobs) as made, traced() as sending:

        def enqueue(chunk: list[Prepared]) -> list[str]:
            ids = enqueue_within(db, map(sending.with_trace, chunk))
            sending.ids += ids
            return ids

        return children.wait_for(db, job, step, made, enqueue, when, answer_of)


@contextmanager
def _spooled(jobs: Iterable[Prepared]) -> Iterator[Iterable[Prepared]]:
    """Make all of the jobs now. There may be millions, so they overflow to a temporary file."""
    with SpooledTemporaryFile(CHUNK_BYTES) as file:
        count = 0
        for chunk in chunks(jobs):
            pickle.dump(chunk, file)
            count += 1
        file.seek(0)
        yield (job for _ in range(count) for job in pickle.load(file))


class Children(Sequence[Upstream]):
    """The id, state and result of each child, in order, read from the database as needed."""

    def __init__(self, parent: Claim, step: str, length: int) -> None:
        self._parent = parent
        self._step = step
        self._length = length
        self._page: tuple[range, list[Upstream]] = (range(0), [])  # Places, and their entries.

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<{self._length} children of step {self._step!r}>"

    @overload
    def __getitem__(self, index: int) -> Upstream: ...
    @overload
    def __getitem__(self, index: slice) -> list[Upstream]: ...
    def __getitem__(self, index: int | slice) -> Upstream | list[Upstream]:
        if isinstance(index, slice):
            return [self[place] for place in range(self._length)[index]]
        if not -self._length <= index < self._length:
            raise IndexError(f"Step {self._step!r} has {self._length} children.")
        place = index % self._length
        places, entries = self._page
        if place not in places:
            places, entries = self._page = self._read_page(place)
        return entries[place - places.start]

    async def __aiter__(self) -> AsyncIterator[Upstream]:
        for place in range(self._length):
            if place in self._page[0]:
                yield self[place]
            else:
                yield await sync_to_async(self.__getitem__)(place)

    def _read_page(self, place: int) -> tuple[range, list[Upstream]]:
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            raise InvalidJob(f"Async code must read more than {PAGE} children with `async for`.")
        start = place - place % PAGE
        places = range(start, start + PAGE)
        return places, children.entries(database(), self._parent, self._step, places)
