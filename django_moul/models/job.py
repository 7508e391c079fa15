"""The job. Its methods that change or wait for it hand over to `operate`."""

import unicodedata
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from django.db import models, router
from django.db.models import Q
from django.db.models.functions import Lower, StrIndex
from django.db.models.lookups import GreaterThan

from django_moul import conf, serialization
from django_moul.fields import (
    AsWritten,
    JSONTextField,
    MomentField,
    NameField,
    PartialIndex,
)
from django_moul.models.changes import SavesChanges
from django_moul.options import PLAIN_LANE, Duration

if TYPE_CHECKING:
    from django_moul.operate.actions import Retried

M = TypeVar("M", bound=models.Model)
Progress = Callable[[int], object]


def alias() -> str:
    """The one database alias that jobs are written to and read from."""
    return conf.parse().database or router.db_for_write(Job)


class Manager(models.Manager[M]):
    """Reads where it writes, whatever a router says: a replica's view of a queue is wrong."""

    def get_queryset(self) -> models.QuerySet[M]:
        return super().get_queryset().using(self._db or alias())


class State(models.TextChoices):
    """The states of a job. Each is equal to its name in lower case."""

    AVAILABLE = "available"
    SCHEDULED = "scheduled"
    WAITING = "waiting"
    EXECUTING = "executing"
    RETRYABLE = "retryable"
    COMPLETED = "completed"
    DISCARDED = "discarded"


class JobQuerySet(models.QuerySet["Job"]):
    """What `Job.objects` returns: a queryset with these methods besides."""

    def tagged(self, tag: str) -> Self:
        """The jobs among these that have this tag."""
        # Tags are stored in their composed form, except by 0.1.0, which kept them as given.
        has_tag = Q()
        for form in {tag, unicodedata.normalize("NFC", tag)}:
            place = StrIndex(AsWritten("tags"), models.Value(serialization.dumps(form)))
            has_tag |= Q(GreaterThan(place, 0))
        return self.filter(has_tag)

    def search(self, text: str) -> "JobQuerySet":
        """The jobs among these that match an id, words, `order=17` or `tag:import`, newest first.

        Masked values cannot be found, which the database cannot judge. So this reads the likely
        jobs at once, and returns a queryset of those that matched. Raises InvalidJob for a search
        that is malformed or too long.
        """
        from django_moul.operate import search

        return search.matching(self, text)

    def failed_with(self, text: str) -> Self:
        """The jobs whose last error has this text in its first line, or as its whole cause."""
        # On MySQL `icontains` would follow the column's binary collation.
        has_text = Q(folded__contains=Lower(models.Value(text)))
        return self.alias(folded=Lower("error")).filter(has_text | Q(cause=text))

    def retry(
        self,
        *,
        from_step: str | None = None,
        include_cancelled: bool = False,
        progress: Progress | None = None,
    ) -> "Retried":
        """Make the discarded jobs among these available again, and count them.

        With `from_step`, do as `Job.retry` does for each that allows it, in whatever state.
        """
        from django_moul.operate import actions

        if from_step is not None:
            return actions.rerun_all(self, from_step, include_cancelled, progress)
        return actions.retry_all(self, include_cancelled, progress)

    def cancel(self, *, progress: Progress | None = None) -> int:
        """Cancel the unfinished jobs among these, and count them."""
        from django_moul.operate import actions

        return actions.cancel_all(self, progress)

    def delete(self, *, progress: Progress | None = None) -> tuple[int, dict[str, int]]:
        """Delete these jobs, except any that are executing."""
        from django_moul.operate import actions

        count = actions.delete_all(self, progress)
        return count, {Job._meta.label: count}

    # As Django marks its own: not for templates, and not for `Job.objects` as a whole.
    retry.alters_data = cancel.alters_data = delete.alters_data = True  # type: ignore[attr-defined]
    delete.queryset_only = True  # type: ignore[attr-defined]


if TYPE_CHECKING:
    # Only mypy's plugin follows `from_queryset`, so spell out its result for other checkers.
    class JobManager(Manager["Job"]):
        def get_queryset(self) -> JobQuerySet: ...
        def all(self) -> JobQuerySet: ...
        def filter(self, *args: Any, **kwargs: Any) -> JobQuerySet: ...
        def exclude(self, *args: Any, **kwargs: Any) -> JobQuerySet: ...
        def order_by(self, *field_names: Any) -> JobQuerySet: ...
        def tagged(self, tag: str) -> JobQuerySet: ...
        def search(self, text: str) -> JobQuerySet: ...
        def failed_with(self, text: str) -> JobQuerySet: ...
        def retry(
            self,
            *,
            from_step: str | None = None,
            include_cancelled: bool = False,
            progress: Progress | None = None,
        ) -> Retried: ...
        def cancel(self, *, progress: Progress | None = None) -> int: ...

else:
    JobManager = Manager.from_queryset(JobQuerySet, "JobManager")


class Job(SavesChanges):
    """One request to run a worker."""

    id = NameField(primary_key=True, max_length=64)
    sequence = models.BigIntegerField(help_text="Enqueue order, in nanoseconds since 1970.")
    state = NameField(max_length=9, choices=State)
    queue = NameField(max_length=100)
    worker = NameField(max_length=190)
    priority = models.IntegerField()
    attempt = models.IntegerField(default=0, db_default=0)
    max_attempts = models.IntegerField()
    timeout = models.FloatField(null=True)

    inserted_at = MomentField()
    scheduled_at = MomentField()
    expires_at = MomentField(null=True)
    attempted_at = MomentField(null=True)
    attempted_by = NameField(max_length=64, null=True)
    completed_at = MomentField(null=True)
    discarded_at = MomentField(null=True)
    cancelled_at = MomentField(null=True)
    failed_at = MomentField(null=True, help_text="When its last error was recorded.")

    claim = models.BigIntegerField(null=True, help_text="Only its holder may record an outcome.")
    watched = models.BooleanField(
        default=False, db_default=False, help_text="Others act on this job's outcome."
    )
    unique_key = NameField(max_length=32, null=True)
    gate = NameField(max_length=40, null=True, help_text="The limit or pause it passes through.")
    lane = NameField(
        max_length=64,
        default=PLAIN_LANE,
        db_default=PLAIN_LANE,
        help_text="Made from its `fair` key. The lanes of a queue take turns.",
    )
    debounce_until = MomentField(null=True, help_text="No later enqueue may put it off past this.")
    merges = models.IntegerField(null=True, help_text="The other enqueues whose work it does.")
    superseded_by = NameField(
        max_length=64, null=True, help_text="The newer debounced job that started in its place."
    )
    run_when = NameField(max_length=9, null=True, help_text="What it needs of its upstream jobs.")
    waits_for = NameField(
        max_length=8, null=True, help_text="What it waits for: sleep, event, children or code."
    )
    wait_step = NameField(max_length=190, null=True, help_text="The name of its latest wait.")
    run_id = NameField(max_length=64, null=True, help_text="Set by a restart or a rerun.")
    error = NameField(max_length=255, null=True, help_text="The last error, in a line.")
    cause = NameField(max_length=190, null=True, help_text="That line without its particulars.")
    raised_in = NameField(max_length=120, null=True, help_text="The function and line, if known.")
    suspect = models.BooleanField(
        null=True, help_text="It was running when its node died, so it next runs alone."
    )

    # The long columns come last, so that SQLite reaches the others without reading them.
    tags = JSONTextField(default=list)
    meta = JSONTextField(default=dict)
    progress = JSONTextField(null=True)
    args = JSONTextField(default=dict)
    result = JSONTextField(null=True)
    errors = JSONTextField(default=list)

    objects: ClassVar[JobManager] = JobManager()

    class Meta:
        db_table = "moul_job"
        base_manager_name = "objects"
        permissions = [
            ("manage_queues", "Can pause queues and run schedules"),
            ("emit_events", "Can emit events"),
        ]
        indexes = [
            models.Index(name="moul_newest", fields=["sequence"]),
            PartialIndex(
                name="moul_available",
                only=Q(state="available"),
                fields=["queue", "priority", "lane", "scheduled_at", "sequence"],
            ),
            PartialIndex(
                name="moul_later",
                only=Q(state="scheduled") | Q(state="retryable"),
                fields=["state", "scheduled_at", "queue"],
            ),
            PartialIndex(
                name="moul_waiting",
                only=Q(state="waiting") | Q(state="scheduled") | Q(state="retryable"),
                fields=["state", "queue", "scheduled_at"],
            ),
            PartialIndex(name="moul_executing", only=Q(state="executing"), fields=["claim"]),
            PartialIndex(
                name="moul_completed", only=Q(state="completed"), fields=["worker", "completed_at"]
            ),
            PartialIndex(
                name="moul_failed",
                only=Q(state="discarded") | Q(state="retryable") | Q(cause__isnull=False),
                fields=[
                    "state",
                    "worker",
                    "cause",
                    "queue",
                    "raised_in",
                    "discarded_at",
                    "failed_at",
                ],
            ),
            PartialIndex(
                name="moul_unique", only=Q(unique_key__isnull=False), fields=["unique_key"]
            ),
            PartialIndex(name="moul_suspect", only=Q(suspect__isnull=False), fields=["suspect"]),
            PartialIndex(
                name="moul_gated",
                only=Q(gate__isnull=False),
                fields=["gate", "state", "queue", "priority", "lane", "scheduled_at", "sequence"],
            ),
        ]

    def __str__(self) -> str:
        return str(self.id)

    @property
    def fair(self) -> str | None:
        """The key under which it takes turns with other jobs, shortened if it is long."""
        return None if self.lane == PLAIN_LANE else str(self.lane).partition(":")[2]

    def retry(self, *, from_step: str | None = None) -> bool:
        """Run a discarded job again, hurry one that is not yet due, or have a flow look again.

        False if it is none of those. `from_step` first forgets that entry of its journal and all
        later ones, and also works on a completed job. Raises InvalidJob if that is refused.
        """
        from django_moul.operate import actions

        return actions.retry_one(self, from_step)

    def cancel(self) -> bool:
        """Discard the job, once its handler has stopped. False if it had already finished."""
        from django_moul.operate import actions

        return actions.cancel_one(self)

    def delete(self, *args: Any, **kwargs: Any) -> tuple[int, dict[str, int]]:
        """Delete the job. Raises JobExecuting if it is running."""
        from django_moul.operate import actions

        count = actions.delete_one(self)
        return count, {self._meta.label: count}

    retry.alters_data = cancel.alters_data = True  # type: ignore[attr-defined]

    def get_result(self, timeout: Duration | None = None) -> Any:
        """Wait for the job to complete. Raises NoResult if it will not, or TimeoutError."""
        from django_moul.operate import results

        return results.wait(self, timeout)

    async def aget_result(self, timeout: Duration | None = None) -> Any:
        """As `get_result`, for async code."""
        from django_moul.operate import results

        return await results.await_(self, timeout)

    def watch_url(
        self,
        *,
        result: bool = False,
        cancel: bool = False,
        expires: Duration | datetime | None = None,
    ) -> str:
        """A signed URL for the job's state, progress and stream. By default it lasts a day.

        With `result` it also shows the result, and with `cancel` a POST to it cancels the job.
        """
        from django_moul.watch import links

        return links.url_of(self, result=result, cancel=cancel, expires=expires)


class Overview(Job):
    """The admin lists only models, so each of its other pages needs one."""

    class Meta:
        proxy = True
        default_permissions = ()
        verbose_name_plural = "overview"


class DeadLetter(Job):
    class Meta:
        proxy = True
        default_permissions = ()
