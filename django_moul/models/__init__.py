"""The tables, imported on first use: `@worker` has to work before Django can load models."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "CeleryValue",
    "Chunk",
    "DeadLetter",
    "DeadNode",
    "Dependency",
    "Event",
    "Job",
    "JobQuerySet",
    "Lock",
    "LogLine",
    "LongArguments",
    "MailPiece",
    "Node",
    "Overview",
    "PastWait",
    "Pause",
    "Progress",
    "RateUse",
    "Recheck",
    "Schedule",
    "Selection",
    "State",
    "Step",
    "Submission",
    "Subscription",
    "Taken",
    "Total",
    "alias",
]

if TYPE_CHECKING:
    from django_moul.models.celery import CeleryValue
    from django_moul.models.internal import (
        Chunk,
        DeadNode,
        Dependency,
        Event,
        Lock,
        LogLine,
        LongArguments,
        MailPiece,
        Node,
        PastWait,
        Pause,
        RateUse,
        Recheck,
        Selection,
        Step,
        Submission,
        Subscription,
        Taken,
        Total,
    )
    from django_moul.models.job import (
        DeadLetter,
        Job,
        JobQuerySet,
        Overview,
        Progress,
        State,
        alias,
    )
    from django_moul.models.schedule import Schedule
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for module in ("job", "internal", "celery", "schedule"):
            found = vars(import_module(f"{__name__}.{module}"))
            globals().update({name: found[name] for name in __all__ if name in found})
        return globals()[name]
