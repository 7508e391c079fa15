"""Recording outcomes after the database has refused a transaction that held them.

One outcome may be at fault: its text may not fit the connection's character set, or its job may
be locked. It must not hold up the others, and must itself be recorded in some form. Drivers do
not say reliably whether the data or the database was at fault, so we find out by trying.
"""

import json
import logging
from contextlib import suppress
from functools import partial

from django.db import Error
from msgspec.structs import replace

from django_moul.core.failures import MAX_CAUSE_CHARACTERS, Failure
from django_moul.core.outcomes import Ending, Outcome
from django_moul.core.record import record_unlocked
from django_moul.db import Database, in_halves
from django_moul.exceptions import InvalidJob

logger = logging.getLogger("django_moul")

SHORT_MESSAGE = 200  # Characters of an error that the barest form keeps.


class _Refused(Exception):
    """The database works, and will not take these outcomes."""


def record_separately(db: Database, outcomes: list[Outcome]) -> list[Outcome]:
    """Record what can be recorded now, and return the rest. Raises if the database is down."""
    record = partial(_try_to_record, db)
    return in_halves(outcomes, record, _Refused, lambda outcome, _: _in_some_form(db, outcome))


def _in_some_form(db: Database, outcome: Outcome) -> list[Outcome]:
    # A deadlock is a refusal too, so the forms that lose nothing are each tried again.
    escaped = _escaped(outcome)
    for form in outcome, escaped, escaped, _bare(outcome):
        try:
            return [outcome] if _try_to_record(db, [form]) else []
        except _Refused as error:
            why = " ".join(str(error).split())
    logger.error("The database refuses the outcome of %s, will retry: %s", outcome.claim.id, why)
    return [outcome]


def _try_to_record(db: Database, outcomes: list[Outcome]) -> list[Outcome]:
    """Returns the outcomes whose jobs someone else has locked."""
    try:
        with db.transaction():
            busy = record_unlocked(db, outcomes)
    except Exception as error:
        _check_database(db)
        raise _Refused(error) from error
    return [outcome for outcome in outcomes if outcome.claim.id in busy]


def _check_database(db: Database) -> None:
    """Raise unless the database takes other writes. Some refusals also end the connection."""
    with suppress(Error):
        db.connection.close()
    with db.transaction():
        db.execute("UPDATE moul_job SET claim = claim WHERE id = ''")


def _escaped(outcome: Outcome) -> Outcome:
    """The same outcome in ASCII, which every character set holds."""
    failure = outcome.failure and replace(
        outcome.failure,
        exception=_ascii(outcome.failure.exception),
        message=_ascii(outcome.failure.message),
        traceback=_ascii(outcome.failure.traceback),
        cause=_ascii(outcome.failure.cause)[:MAX_CAUSE_CHARACTERS],
    )
    result = outcome.result and json.dumps(json.loads(outcome.result))
    progress = outcome.progress and json.dumps(json.loads(outcome.progress))
    log = outcome.log and [replace(line, message=_ascii(line.message)) for line in outcome.log]
    return replace(outcome, failure=failure, result=result, progress=progress, log=log)


def _bare(outcome: Outcome) -> Outcome:
    """The outcome with as little of the handler's own text as will do."""
    failure = None
    if outcome.failure:
        message = _ascii(outcome.failure.message)[:SHORT_MESSAGE]
        failure = Failure(_ascii(outcome.failure.exception), message)
    elif outcome.result:
        failure = Failure.of(InvalidJob("The job completed, but the database refused its result."))
    elif outcome.suspension:
        failure = Failure.of(InvalidJob("The database refused the job's wait or its children."))
        outcome = replace(outcome, ending=Ending.DISCARDED, suspension=None)
    return replace(outcome, failure=failure, result=None, progress=None, log=None)


def _ascii(text: str) -> str:
    return text.encode("ascii", "backslashreplace").decode()
