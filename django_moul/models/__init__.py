from django_moul.models.internal import (
    Dependency,
    Lock,
    Node,
    Pause,
    RateUse,
    Recheck,
    Step,
    Tick,
    Total,
)
from django_moul.models.job import DeadLetter, Job, JobQuerySet, Overview, Progress, State, alias

__all__ = [
    "DeadLetter",
    "Dependency",
    "Job",
    "JobQuerySet",
    "Lock",
    "Node",
    "Overview",
    "Pause",
    "Progress",
    "RateUse",
    "Recheck",
    "State",
    "Step",
    "Tick",
    "Total",
    "alias",
]
