"""The tables around jobs, which a project has no need to touch."""

from datetime import datetime, timedelta
from typing import Any, ClassVar, Self, TypeVar

from django.db import connections, models

from django_moul.fields import (
    UNNUMBERED,
    AnyTextField,
    JSONTextField,
    MomentField,
    NameField,
    PartialIndex,
)
from django_moul.models.job import Job, Manager, alias

M = TypeVar("M", bound=models.Model)

KEYS_PER_DELETE = 500  # An old SQLite takes fewer than a thousand parameters.
KEEP_DISCARDED_MAIL = timedelta(days=7)  # For this long, a discarded mail can still be retried.


class QuietQuerySet(models.QuerySet[M]):
    def delete(self) -> tuple[int, dict[str, int]]:
        meta = self.model._meta
        keys = list(self.values_list("pk", flat=True))
        count = 0
        with connections[self.db].cursor() as cursor:
            for start in range(0, len(keys), KEYS_PER_DELETE):
                some = keys[start : start + KEYS_PER_DELETE]
                listed = ", ".join(["%s"] * len(some))
                sql = f"DELETE FROM {meta.db_table} WHERE {meta.pk.column} IN ({listed})"
                cursor.execute(sql, some)
                count += cursor.rowcount
        return count, {meta.label: count}

    delete.alters_data = delete.queryset_only = True  # type: ignore[attr-defined]


class QuietManager(Manager[M]):
    def get_queryset(self) -> models.QuerySet[M]:
        return QuietQuerySet(self.model, using=self._db or alias())


class Internal(models.Model):
    """Saving and deleting these rows sends no signal.

    A receiver for all models, such as an audit log, would run while we hold locks, and would copy
    what no page shows, such as the text of a mail.
    """

    objects: ClassVar[QuietManager[Self]] = QuietManager()

    class Meta:
        abstract = True
        base_manager_name = "objects"
        default_permissions = ()

    def save(self, *, using: str | None = None, **options: Any) -> None:
        rows = type(self)._base_manager.db_manager(using)
        columns = {field.attname for field in self._meta.concrete_fields} - {self._meta.pk.attname}
        changed = {name: getattr(self, name) for name in options.get("update_fields") or columns}
        if self._state.adding or not rows.filter(pk=self.pk).update(**changed):
            rows.bulk_create([self])


class Dependency(Internal):
    """`job` comes after `upstream`. The upstream job may be deleted first; `outcome` stays."""

    job = models.ForeignKey(
        Job, models.CASCADE, related_name="dependencies", db_index=False, db_constraint=False
    )
    upstream_id = NameField(max_length=64)
    outcome = NameField(max_length=9, help_text="pending, completed, discarded, deleted or closed")
    # These are set only where the upstream job is a child; see `flows/children.py`.
    step = NameField(max_length=190, null=True, help_text="The wait that enqueued the child.")
    place = models.IntegerField(null=True, help_text="Its place among that wait's children.")
    # A copy of how the child ended, taken before that could change.
    kept_worker = NameField(max_length=190, null=True)
    kept_error = NameField(max_length=255, null=True)
    kept_result = AnyTextField(null=True)

    class Meta(Internal.Meta):
        db_table = "moul_dependency"
        indexes = [
            models.Index(name="moul_upstream_of", fields=["job", "outcome"]),
            models.Index(name="moul_dependants_of", fields=["upstream_id", "outcome"]),
            PartialIndex(
                name="moul_children_of",
                only=models.Q(step__isnull=False),
                fields=["job", "step", "place"],
            ),
        ]


class Step(Internal):
    """An entry in a job's journal: an answer that later runs of its handler are given too."""

    job = models.ForeignKey(
        Job, models.CASCADE, related_name="steps", db_index=False, db_constraint=False
    )
    position = models.BigIntegerField(help_text="The order in which the handler got its answers.")
    name = NameField(max_length=190)
    kind = NameField(max_length=8, default="step", db_default="step")
    finished_at = MomentField(null=True, help_text="Empty while a wait has no stored answer.")
    error = NameField(
        max_length=255, null=True, help_text="A failure or a failed child, in a line."
    )

    # These are only for waits.
    started_at = MomentField(null=True)
    deadline = MomentField(null=True)
    children = models.IntegerField(null=True, help_text="How many it enqueued.")
    run_when = NameField(max_length=9, null=True, help_text="What it needs of its children.")
    event_id = models.BigIntegerField(null=True, help_text="The event that it took.")
    scope = NameField(max_length=190, null=True)
    event_names = JSONTextField(null=True)

    prepared = AnyTextField(null=True, help_text="An undo's job, until that is dropped.")
    types = AnyTextField(null=True, help_text="How its value must be read.")
    value = JSONTextField(null=True)

    class Meta(Internal.Meta):
        db_table = "moul_step"
        constraints = [models.UniqueConstraint(name="moul_journal", fields=["job", "position"])]
        indexes = [
            PartialIndex(
                name="moul_events_taken",
                only=models.Q(event_id__isnull=False),
                fields=["job", "event_id"],
            ),
            PartialIndex(
                name="moul_waits_by_start",
                only=models.Q(started_at__isnull=False),
                fields=["started_at"],
            ),
        ]


class Recheck(Internal):
    """A note to the nodes to look at something again; it commits with the reason why."""

    kind = NameField(max_length=9)
    subject = NameField(max_length=64)
    due_at = MomentField(db_index=True)

    class Meta(Internal.Meta):
        db_table = "moul_recheck"
        indexes = [
            PartialIndex(
                name="moul_gate_rechecks", only=models.Q(kind="gate"), fields=["subject", "due_at"]
            ),
            models.Index(name="moul_rechecks_by_kind", fields=["kind", "due_at"]),
        ]


class RateUse(Internal):
    """One start that counts against a rate until `ends`, in seconds on the database's clock."""

    gate = NameField(max_length=40)
    claim = models.BigIntegerField(db_index=True)
    ends = models.FloatField()

    class Meta(Internal.Meta):
        db_table = "moul_rate_use"
        indexes = [models.Index(name="moul_rate_window", fields=["gate", "ends"])]


class Lock(Internal):
    """A row to lock, where the database has no lock that ends with the transaction."""

    class Meta(Internal.Meta):
        db_table = "moul_lock"


class Pause(Internal):
    """A paused queue, or with `worker`, one paused worker in it."""

    gate = NameField(primary_key=True, max_length=40)
    queue = NameField(max_length=100)
    worker = NameField(max_length=190, null=True)
    paused_at = MomentField()

    class Meta(Internal.Meta):
        db_table = "moul_pause"


class Node(Internal):
    """A process that runs jobs. They are its own until `lease_ends`, on the database's clock."""

    id = NameField(primary_key=True, max_length=64)
    host = NameField(max_length=255)
    pid = models.IntegerField(null=True)
    concurrency = models.IntegerField()
    started_at = MomentField()
    lease_ends = models.FloatField()
    queues = JSONTextField(help_text="Names and caps; empty for every queue.")
    workers = JSONTextField(help_text="Names and signature checksums.")
    lease = models.FloatField(null=True, help_text="The length of its lease, in seconds.")
    trouble = NameField(
        max_length=8, null=True, help_text="Why it cannot claim and record: starting or stalled."
    )

    class Meta(Internal.Meta):
        db_table = "moul_node"

    def serves(self, queue: str) -> bool:
        return not self.queues or queue in self.queues


class DeadNode(Internal):
    """A node that ended without warning, kept for a week so that operators can see it."""

    id = NameField(primary_key=True, max_length=64)
    host = NameField(max_length=255)
    pid = models.IntegerField(null=True)
    died_at = MomentField()
    reason = NameField(max_length=255)
    held = models.IntegerField(help_text="How many jobs it had claimed.")
    running = JSONTextField(help_text="The id and worker of each job that may have been running.")

    class Meta(Internal.Meta):
        db_table = "moul_dead_node"


class Total(Internal):
    """A worker's attempts in one minute since 1970; minute 0 holds them for all time."""

    minute = models.IntegerField()
    queue = NameField(max_length=100)
    worker = NameField(max_length=190)
    completed = models.BigIntegerField()
    failed = models.BigIntegerField()
    run_seconds = models.FloatField()
    wait_seconds = models.FloatField()
    run_histogram = JSONTextField(null=True, help_text="See `core.totals`.")
    wait_histogram = JSONTextField(null=True)

    class Meta(Internal.Meta):
        db_table = "moul_total"
        constraints = [
            models.UniqueConstraint(name="moul_total_once", fields=["minute", "queue", "worker"])
        ]


class PastWait(Internal):
    """When a flow was waiting before it restarted. The events that came meanwhile are kept."""

    started_at = MomentField()
    ended_at = MomentField()

    class Meta(Internal.Meta):
        db_table = "moul_past_wait"


class Taken(Internal):
    """What a job took before it restarted: one event, or all of a topic's `through` a number."""

    job = models.ForeignKey(
        Job, models.CASCADE, related_name="+", db_index=False, db_constraint=False
    )
    topic = NameField(max_length=32)
    event_id = models.BigIntegerField(null=True)
    through = models.BigIntegerField(null=True)

    class Meta(Internal.Meta):
        db_table = "moul_taken"
        indexes = [models.Index(name="moul_taken_by", fields=["job", "topic", "event_id"])]


class Event(Internal):
    """What `emit` stored. Each job that waits for its name may take it once."""

    topic = NameField(max_length=32, help_text="A digest of its scope and name.")
    scope = NameField(max_length=190)
    name = NameField(max_length=190)
    unique_key = NameField(max_length=32, null=True, help_text="A digest of its scope and id.")
    emitted_at = MomentField()
    number = models.BigIntegerField(default=UNNUMBERED, db_default=UNNUMBERED)  # See `inbox.py`.
    value = JSONTextField(null=True)

    class Meta(Internal.Meta):
        db_table = "moul_event"
        constraints = [
            models.UniqueConstraint(name="moul_event_once", fields=["unique_key", "topic"])
        ]
        indexes = [
            models.Index(name="moul_events_of", fields=["topic", "number", "emitted_at", "id"])
        ]


class Subscription(Internal):
    """A waiting job is to be woken by an event of this topic, or at the deadline."""

    job = models.ForeignKey(
        Job, models.CASCADE, related_name="subscriptions", db_index=False, db_constraint=False
    )
    topic = NameField(max_length=32)
    taken_through = models.BigIntegerField(default=0, db_default=0)
    since = MomentField(help_text="Earlier events were too old when the wait began.")
    deadline = MomentField(null=True)

    class Meta(Internal.Meta):
        db_table = "moul_subscription"
        indexes = [
            models.Index(name="moul_subscriptions_of", fields=["job"]),
            models.Index(name="moul_subscribers_to", fields=["topic"]),
        ]


class LogLine(Internal):
    job = models.ForeignKey(
        Job, models.CASCADE, related_name="log_lines", db_index=False, db_constraint=False
    )
    claim = models.BigIntegerField(help_text="Tells apart runs that have one attempt number.")
    number = models.BigIntegerField(help_text="Its place in that run, from 1.")
    attempt = models.IntegerField()
    at = MomentField()
    level = NameField(max_length=20)
    logger = NameField(max_length=190)
    message = AnyTextField()

    class Meta(Internal.Meta):
        db_table = "moul_log_line"
        constraints = [
            models.UniqueConstraint(name="moul_log_line_once", fields=["job", "claim", "number"])
        ]


class Chunk(Internal):
    """One value that a handler streamed. See `watch/chunks.py`."""

    job = models.ForeignKey(
        Job, models.CASCADE, related_name="chunks", db_index=False, db_constraint=False
    )
    number = models.BigIntegerField()
    step = NameField(max_length=190, null=True)
    position = models.IntegerField()
    value = AnyTextField(null=True)

    class Meta(Internal.Meta):
        db_table = "moul_chunk"
        constraints = [models.UniqueConstraint(name="moul_chunk_once", fields=["job", "number"])]


class Submission(Internal):
    """A form that has been sent, so that sending it again repeats its answer and not its action."""

    id = NameField(primary_key=True, max_length=64)
    created_at = MomentField()
    report = JSONTextField(null=True, help_text="Empty until its action has ended.")

    class Meta(Internal.Meta):
        db_table = "moul_submission"


class Selection(Internal):
    """A chunk of the keys that a confirmation page or a `background_action` is to act on."""

    token = NameField(max_length=32, db_index=True)
    created_at = MomentField()
    ids = JSONTextField()

    class Meta(Internal.Meta):
        db_table = "moul_selection"


class LongArguments(Internal):
    """On SQLite, a job's arguments if they are long. `db/sqlite/` says why."""

    job = models.OneToOneField(
        Job, models.CASCADE, primary_key=True, related_name="+", db_constraint=False
    )
    args = JSONTextField()

    class Meta(Internal.Meta):
        db_table = "moul_long_arguments"


class MailPiece(Internal):
    """A slice of one encoded message. A whole one could outgrow a MySQL packet.

    Mail is kept apart from its job, where no page or API shows it.
    """

    job = models.ForeignKey(
        Job, models.CASCADE, related_name="+", db_index=False, db_constraint=False
    )
    number = models.IntegerField(help_text="Its place in the message, from 0.")
    data = models.BinaryField()

    class Meta(Internal.Meta):
        db_table = "moul_mail_piece"
        constraints = [
            models.UniqueConstraint(name="moul_mail_piece_once", fields=["job", "number"])
        ]

    @classmethod
    def drop(cls, job_id: str) -> None:
        cls.objects.filter(job_id=job_id).delete()

    @classmethod
    def prune(cls, now: datetime) -> None:
        expired = cls.objects.filter(number=0, job__discarded_at__lt=now - KEEP_DISCARDED_MAIL)
        for job_id in expired.values_list("job_id", flat=True):
            cls.drop(job_id)
