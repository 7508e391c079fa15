"""`job.each`: calling a function for every row of a queryset, with each row's writes made once.

To the journal a walk is a step, whose value is the count. While it is under way it also has one
entry of the kind "cursor", which says how far it has got. A page's writes and the cursor's move
commit together, and only if the job is still this attempt's.
"""

import time
from collections.abc import Callable
from types import CoroutineType, GeneratorType
from typing import Any

import msgspec
from asgiref.sync import iscoroutinefunction
from django.db.models import Manager, QuerySet

from django_moul import compat, models, serialization, validation
from django_moul.core import transitions
from django_moul.db import CHUNK, Database, database
from django_moul.exceptions import InvalidJob, JobInterrupted
from django_moul.flows import journal
from django_moul.flows.replay import Replay
from django_moul.jobs.context import running_step
from django_moul.jobs.model_arguments import key_as_json, parse_key

DEFAULT_SIZE = 100
PAGE_SECONDS = 0.02  # The site may be waiting for a page's locks.

_CHECKS = {"size": validation.integer(1, CHUNK)}


class Cursor(msgspec.Struct):
    """Its keys are in their JSON form."""

    table: str
    highest: Any  # The walk ends here, or it might never catch up with the site's new rows.
    total: int
    last: Any = None
    done: int = 0


class Walk:
    def __init__(
        self, replay: Replay, name: str, rows: Any, function: Callable[[Any], object], size: int
    ) -> None:
        self._replay = replay
        self._job = replay.job
        self._name = name
        self._rows = _pageable(name, rows)
        self._model = self._rows.model
        self._function = function
        self._size = validation.clean({"size": size}, _CHECKS, "option").get("size", DEFAULT_SIZE)
        if not callable(function) or iscoroutinefunction(function):
            raise _not_sync(name, function)

    def run(self) -> int:
        db = database()
        position, cursor = self._resume(db) or self._start()
        while keys := self._next_keys(cursor):
            while keys:
                if self._job.is_stopping:
                    raise JobInterrupted(f"{self._name!r} was told to stop, after a whole page.")
                with db.transaction(for_handler=True):
                    passed = self._do_page(keys[: self._size], cursor)
                    self._save(db, position, cursor)
                del keys[:passed]
                db.yield_write_lock()
        self._job.progress(cursor.done, cursor.done)
        return cursor.done

    def _resume(self, db: Database) -> tuple[int, Cursor] | None:
        """The claim's journal would not do, since this attempt may have tried the walk already."""
        sql = "SELECT position, value FROM moul_step WHERE job_id = ? AND name = ? AND kind = ?"
        with db.transaction():
            journal.lock_own(db, self._job.claim)  # This waits for a commit that is in flight.
            found = db.rows(sql, self._job.id, self._name, "cursor")
        if not found:
            return None
        ((position, value),) = found
        cursor = msgspec.json.decode(value, type=Cursor)
        if cursor.table != self._model._meta.db_table:
            why = f"{self._name!r} was part way through another table, {cursor.table}"
            self._replay.hold(why, self._name)
        return position, cursor

    def _start(self) -> tuple[int, Cursor]:
        highest = self._rows.values_list("pk", flat=True).last()
        stored = None if highest is None else key_as_json(self._model, highest)
        cursor = Cursor(self._model._meta.db_table, stored, self._rows.count())
        entry = self._replay.new(self._name, "cursor", value=serialization.dumps(cursor))
        self._replay.store(entry)
        return entry.position, cursor

    def _next_keys(self, cursor: Cursor) -> list[Any]:
        """This is done with no lock held, since a filter may have to pass over many rows."""
        if cursor.highest is None:
            return []
        ahead = self._rows.filter(pk__lte=parse_key(self._model, cursor.highest))
        if cursor.last is not None:
            ahead = ahead.filter(pk__gt=parse_key(self._model, cursor.last))
        # A filter across a relation can give a row several times.
        return list(dict.fromkeys(ahead.values_list("pk", flat=True)[:CHUNK]))

    def _do_page(self, keys: list[Any], cursor: Cursor) -> int:
        """Move the cursor past as many of these keys as there is time for, and count them."""
        self._lock(keys)
        rows = {row.pk: row for row in self._rows.filter(pk__in=keys)}
        ends_at = time.monotonic() + PAGE_SECONDS
        passed = 0
        for key in keys:
            passed += 1
            if key in rows:  # Otherwise it is gone, or no longer passes the filter.
                self._call(rows[key])
                cursor.done += 1
            if time.monotonic() > ends_at:
                break
        cursor.last = key_as_json(self._model, keys[passed - 1])
        return passed

    def _lock(self, keys: list[Any]) -> None:
        """Lock in a separate query, as databases refuse to with an outer join or an aggregate."""
        db = database()
        if db.has_one_writer:
            return
        rows = self._model._base_manager.using(self._rows.db).filter(pk__in=keys).order_by("pk")
        # The site may still add rows that refer to these, as it could during a plain UPDATE.
        rows = rows.select_for_update(no_key=db.connection.features.has_select_for_no_key_update)
        # Only the tables that are read get locked, and `save()` writes those of a model's parents.
        has_parents = bool(self._model._meta.concrete_model._meta.parents)
        list(rows.values_list() if has_parents else rows.values_list("pk"))

    def _call(self, row: object) -> None:
        value = self._function(row)
        if isinstance(value, CoroutineType | GeneratorType):  # Its body has not run.
            value.close()
            self._replay.refuse(_not_sync(self._name, self._function))
        step = running_step()
        if step and step.was_told_to_stop:  # It may have left the row half done.
            raise JobInterrupted(f"{self._name!r} was told to stop, and its page is undone.")

    def _save(self, db: Database, position: int, cursor: Cursor) -> None:
        job = self._job
        job.saw_cancel |= bool(journal.lock_own(db, job.claim).cancelled)
        db.execute(
            "UPDATE moul_step SET value = ?, finished_at = ? WHERE job_id = ? AND position = ?",
            *(serialization.dumps(cursor), transitions.now(), job.id, position),
        )
        if job.attempt != 1 or job.claim.expires:
            journal.count_attempts_afresh(db, job.claim)
        # The node must not store this. At a strict isolation level, its write to the job's row
        # would fail whichever page was under way.
        job.progress(cursor.done, max(cursor.done, cursor.total))
        job.stored_progress = job.reported
        db.update([job.id], progress=job.progress_json)


def _pageable(name: str, rows: object) -> QuerySet[Any]:
    """The rows in the order of their keys, on the database that is written to."""
    if not isinstance(rows, QuerySet | Manager):
        raise InvalidJob(f"{name!r} needs a queryset, not a {type(rows).__name__}.", "step")
    queryset = rows.all()
    if part := compat.part_that_prevents_paging(queryset):
        raise InvalidJob(
            f"{name!r} locks and reads whole rows, a page at a time in the order of their keys, so "
            f"its queryset cannot have {part}.",
            "step",
        )
    alias = queryset.select_for_update().db
    if alias != models.alias():
        raise InvalidJob(
            f"The rows of {name!r} are in the database {alias!r}, and jobs are in "
            f"{models.alias()!r}, so a page could not commit together with the job's place.",
            "step",
        )
    return queryset.using(alias).order_by("pk")


def _not_sync(name: str, function: object) -> InvalidJob:
    return InvalidJob(
        f"{name!r} needs a sync function of one row, which neither awaits nor yields, since it "
        f"runs in a transaction. It was given {function!r:.100}.",
        "step",
    )
