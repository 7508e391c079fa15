"""The features that take part in a job's life, in order. The core knows of none of them."""

from django_moul.store import (
    batches,
    children,
    events,
    expiry,
    fairness,
    gates,
    pauses,
    steps,
    unique,
)
from django_moul.store.due import Recheck
from django_moul.store.rules import Rule

RULES: list[type[Rule]] = [
    expiry.Expiry,
    pauses.Pauses,
    gates.Limits,
    batches.Batches,
    fairness.Fairness,
    unique.Unique,
    # The rules above may still leave jobs out, so these come last.
    gates.Rates,
    steps.ReadAhead,
]

# What acts on each kind of recheck. It is called if any of its kinds has fallen due.
RECHECKS: dict[tuple[str, ...], Recheck] = {
    ("upstream", "dependant"): children.recheck,
    ("topic", "waiter"): events.recheck,
    ("gate",): batches.recheck,
}
