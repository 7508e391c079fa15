"""Flows whose code no longer fits their journal. They wait, using no attempt, for other code."""

import logging
from datetime import datetime
from functools import partial
from typing import Self

from django_moul.core import transitions
from django_moul.core.failures import Failure
from django_moul.core.outcomes import Suspension
from django_moul.core.transitions import Change
from django_moul.db import CHUNK, Database
from django_moul.exceptions import FlowHeld
from django_moul.masking import Masker

logger = logging.getLogger("django_moul.jobs")

_HELD_BY_NODES_THAT_ARE_GONE = """SELECT id FROM moul_job @index(moul_failed)
    WHERE state = 'waiting' AND cause IS NOT NULL AND waits_for = 'code'
    AND attempted_by NOT IN (SELECT id FROM moul_node) LIMIT ?"""


class Held(Suspension):
    failure: Failure

    @classmethod
    def because(cls, why: str, from_step: str, masker: Masker) -> Self:
        error = FlowHeld(
            f"The code has changed: {why}. Put the change under job.patched(), or take it back.\n"
            f"Or retry with from_step={from_step!r}, which forgets that entry and all later ones, "
            "and then runs every step that has no entry. A renamed step has its effect again.\n"
            "If no code has changed, a branch was decided outside a step."
        )
        return cls(from_step, Failure.of(error, "", masker))

    @classmethod
    def for_lost_attribute(cls, attribute: str | None, step: str, masker: Masker) -> Self:
        error = FlowHeld(
            f"The stored failure of step {step!r} has no attribute {attribute!r}, since only those "
            "that JSON can hold are stored. Change the code so that it does without, and deploy."
        )
        return cls(step, Failure.of(error, "", masker))

    def put_aside(self, now: datetime) -> Change:
        waiting = {"state": "waiting", "waits_for": "code", "scheduled_at": now}
        return waiting | {
            "gate": None,
            "run_when": None,
            "expires_at": None,
            "failure": self.failure,
        }

    @classmethod
    def record(cls, db: Database, by_job: dict[str, Self]) -> None:
        for job_id, held in by_job.items():
            db.afterwards(partial(logger.warning, "%s is held. %s", job_id, held.failure.message))


def look_again(db: Database, now: datetime) -> int:
    """Wake a chunk of the flows whose nodes have been replaced, as by a deploy, and count them.

    In a rolling deploy an old node may hold a flow once more. It is woken again when that one goes.
    """
    with db.reading():
        ids = db.column(_HELD_BY_NODES_THAT_ARE_GONE, CHUNK)
    if not ids:
        return 0
    with db.transaction():
        held = [row for row in transitions.lock(db, ids, "@skip_locked") if row.waits_for == "code"]
        woken = {"state": "available", "scheduled_at": now}
        transitions.move(db, [(row, woken) for row in held if row.state == "waiting"])
    return len(held)
