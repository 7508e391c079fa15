"""The schedule. It is changed through `Worker.schedule()`, the admin and the nodes."""

from datetime import UTC, datetime
from typing import ClassVar, Self

from django.db import models

from django_moul.fields import AnyTextField, JSONTextField, MomentField, NameField, as_django_time
from django_moul.models.job import Manager


class StoredManager(Manager["Schedule"]):
    def get_queryset(self) -> models.QuerySet["Schedule"]:
        return super().get_queryset().filter(origin=Schedule.Origin.STORED)


class Schedule(models.Model):
    """When to enqueue a job, and what became of the last tick.

    `objects` lists the schedules that `Worker.schedule()` stored. `with_declared` adds a row for
    each `@periodic` that a node has seen. Such a row only keeps the schedule's place in time: the
    code says what it enqueues, and a node whose code lacks the schedule leaves the row alone.

    Ticks are in seconds since 1970, which no clock change makes ambiguous.
    """

    class Origin(models.TextChoices):
        DECLARED = "declared"
        STORED = "stored"

    id = NameField(primary_key=True, max_length=32)
    origin = NameField(max_length=8, choices=Origin)
    name = NameField(max_length=190, db_index=True)
    scope = NameField(max_length=190, help_text="From middleware's scope(); empty without one.")
    worker = NameField(max_length=190)
    changed_at = MomentField()

    cron = AnyTextField(null=True)
    timezone = AnyTextField(null=True)
    every = models.FloatField(null=True)
    spread = models.FloatField()

    enabled = models.BooleanField()
    next_tick = models.FloatField(null=True, help_text="Empty while it is paused.")
    planned_at = models.FloatField(help_text="No tick up to this time is owed.")
    last_run = MomentField(null=True, help_text="When it last enqueued a job.")
    job_id = NameField(max_length=64, null=True, help_text="That job, which may have been pruned.")
    tick_job_id = NameField(max_length=64, null=True, help_text="The last job that a tick made.")
    tick_digest = NameField(max_length=32, null=True, help_text="What that job was asked to do.")
    failures = models.IntegerField(default=0, help_text="Tries in a row that enqueued nothing.")
    error = NameField(max_length=255, null=True, help_text="Why the last try enqueued nothing.")

    options = JSONTextField(default=dict, help_text="What using() set.")
    meta = JSONTextField(default=dict, help_text="What middleware provided.")
    args = JSONTextField(default=dict)

    with_declared: ClassVar[Manager[Self]] = Manager()
    objects: ClassVar[StoredManager] = StoredManager()

    class Meta:
        db_table = "moul_schedule"
        base_manager_name = "with_declared"
        default_permissions = ()
        indexes = [
            models.Index(name="moul_schedule_due", fields=["origin", "next_tick"]),
            models.Index(name="moul_schedule_planned", fields=["origin", "planned_at"]),
        ]

    def __str__(self) -> str:
        return str(self.name)

    @property
    def next_run(self) -> datetime | None:
        """None while it is paused."""
        if self.next_tick is None:
            return None
        return as_django_time(datetime.fromtimestamp(self.next_tick, UTC))
