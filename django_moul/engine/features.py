"""The features that take part in a job's life, in order. The core knows of none of them."""

from collections.abc import Callable
from datetime import datetime

from django_moul.core import totals
from django_moul.core.due import Recheck
from django_moul.core.rules import Rule
from django_moul.db import Database
from django_moul.flows import children, events, holding, retention, runs, undo
from django_moul.jobs import on_discard
from django_moul.models import CeleryValue, MailPiece
from django_moul.rules import admission, batches, expiry, fairness, limits, pauses, unique
from django_moul.watch import chunks

RULES: list[type[Rule]] = [
    expiry.Expiry,
    pauses.Pauses,
    admission.Limits,
    batches.Batches,
    fairness.Fairness,
    unique.Unique,
    # The rules above may still leave jobs out, so these come last.
    admission.Rates,
    runs.Journals,
    chunks.Withdrawal,
]

# What acts on each kind of recheck. It is called if any of its kinds has fallen due.
RECHECKS: dict[tuple[str, ...], Recheck] = {
    ("upstream", "dependant"): children.recheck,
    ("upstream",): undo.recheck,
    ("topic", "waiter"): events.recheck,
    ("gate",): batches.recheck,
    ("discarded",): on_discard.recheck,
}

# The upkeep that goes with pruning jobs. One that returns a count is called until that is 0.
PRUNERS: list[Callable[[Database, datetime], int | None]] = [
    lambda db, now: db.prune(),
    lambda db, now: MailPiece.prune(now),
    lambda db, now: CeleryValue.prune(now),
    totals.prune,
    limits.prune,
    retention.prune,
    holding.look_again,
]
