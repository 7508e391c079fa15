from typing import Any

from django.db import migrations, models
from django.utils import timezone

from django_moul.core.failures import cause_of
from django_moul.fields import AnyTextField, JSONTextField, MomentField, NameField, PartialIndex
from django_moul.masking import MASK, Masker

JOBS_READ_AT_ONCE = 200  # Each may bring a megabyte of arguments.
UNNUMBERED = 2**63 - 1


def add_fields(model: str, **fields: Any) -> list[migrations.AddField]:
    return [migrations.AddField(model, name, field) for name, field in fields.items()]


def create_table(model: str, table: str, **fields: Any) -> migrations.CreateModel:
    serial = models.BigAutoField("ID", auto_created=True, primary_key=True, serialize=False)
    options = {"db_table": table, "default_permissions": (), "base_manager_name": "objects"}
    return migrations.CreateModel(model, list(({"id": serial} | fields).items()), options)


def key_to_job(related_name: str) -> Any:
    return models.ForeignKey(
        "django_moul.job", models.CASCADE, related_name, db_index=False, db_constraint=False
    )


# Failures are masked and dated.


def mask_causes(apps: Any, schema_editor: Any) -> None:
    """A cause is shown where its job is not at hand, so it must be stored without secrets.

    Version 0.1.0 masked none, and 0.2.0 missed some.
    """
    jobs = apps.get_model("django_moul", "Job")._base_manager.using(schema_editor.connection.alias)
    failed = jobs.filter(cause__isnull=False, error__isnull=False)
    ids = list(failed.values_list("id", flat=True))
    for start in range(0, len(ids), JOBS_READ_AT_ONCE):
        some = failed.filter(pk__in=ids[start : start + JOBS_READ_AT_ONCE])
        rows = some.values_list("id", "worker", "args", "meta", "error", "cause")
        for job_id, worker, args, meta, error, cause in rows:
            # A cause that has a mask may hide a step's secret, which the error would bring back.
            line = cause if MASK in cause else error
            masked = Masker(worker, args, meta).error_line(line)
            if masked != line:
                name, _, message = masked.partition(": ")
                jobs.filter(pk=job_id).update(cause=cause_of(name, message))


DATE_FAILURES = """UPDATE moul_job SET failed_at = COALESCE(discarded_at, attempted_at, inserted_at)
    WHERE cause IS NOT NULL AND state != 'completed'"""

FAILURES = [
    migrations.RunPython(mask_causes, migrations.RunPython.noop),
    migrations.RemoveIndex("job", "moul_failed"),
    *add_fields(
        "job", failed_at=MomentField(null=True, help_text="When its last error was recorded.")
    ),
    migrations.RunSQL([DATE_FAILURES], []),
    migrations.AddIndex(
        "job",
        PartialIndex(
            name="moul_failed",
            only=models.Q(state="discarded")
            | models.Q(state="retryable")
            | models.Q(cause__isnull=False),
            fields=["state", "worker", "cause", "queue", "raised_in", "discarded_at", "failed_at"],
        ),
    ),
    migrations.AlterField(
        "total", "run_histogram", JSONTextField(null=True, help_text="See `core.totals`.")
    ),
]

# The rechecks of events join the others.

JOIN_RECHECKS: list[Any] = [
    """INSERT INTO moul_recheck (kind, subject, due_at)
    SELECT kind, subject, due_at FROM moul_event_recheck"""
]
PART_RECHECKS: list[Any] = [
    """INSERT INTO moul_event_recheck (kind, subject, due_at)
    SELECT kind, subject, due_at FROM moul_recheck WHERE kind IN ('topic', 'waiter')""",
    "DELETE FROM moul_recheck WHERE kind IN ('topic', 'waiter')",
]

RECHECKS = [
    migrations.RunSQL(JOIN_RECHECKS, PART_RECHECKS),
    migrations.DeleteModel("EventRecheck"),
    migrations.AddIndex(
        "recheck", models.Index(name="moul_rechecks_by_kind", fields=["kind", "due_at"])
    ),
]

# A schedule's row holds its last tick.


def carry_over_ticks(apps: Any, schema_editor: Any) -> None:
    """Give each schedule that only 0.1.0 has run a row that holds its last tick.

    Only the project's code knows the rest, so the row is blank until a node fills it in.
    """
    alias = schema_editor.connection.alias
    schedules = apps.get_model("django_moul", "Schedule")._base_manager.using(alias)
    ticks = apps.get_model("django_moul", "Tick")._base_manager.using(alias)
    blank = {"origin": "declared", "changed_at": timezone.now(), "spread": 0, "enabled": True}
    for tick in ticks.all():
        last = {"planned_at": tick.latest, "job_id": tick.job_id}
        schedules.get_or_create(pk=tick.pk, defaults=blank | last)


def remove_blank_schedules(apps: Any, schema_editor: Any) -> None:
    schedules = apps.get_model("django_moul", "Schedule")._base_manager
    schedules.using(schema_editor.connection.alias).filter(worker="").delete()


SCHEDULES = [
    migrations.RunPython(carry_over_ticks, remove_blank_schedules),
    migrations.DeleteModel("Tick"),
    *add_fields(
        "schedule",
        tick_job_id=NameField(max_length=64, null=True, help_text="The last job that a tick made."),
        tick_digest=NameField(max_length=32, null=True, help_text="What that job was asked to do."),
    ),
]

# A unique job itself says that others have merged into it.

COUNT_MERGES = """UPDATE moul_job SET merges = (
        SELECT COUNT(*) FROM moul_dependency WHERE upstream_id = moul_job.id AND is_shared
    ) WHERE id IN (SELECT upstream_id FROM moul_dependency WHERE is_shared)"""
MARK_SHARED = """UPDATE moul_dependency SET is_shared = TRUE
    WHERE step IS NOT NULL AND upstream_id IN (SELECT id FROM moul_job WHERE merges > 0)"""

UNIQUE_JOBS = [
    *add_fields(
        "job",
        merges=models.IntegerField(null=True, help_text="The other enqueues whose work it does."),
        superseded_by=NameField(
            max_length=64, null=True, help_text="The newer debounced job that started in its place."
        ),
    ),
    migrations.RunSQL([COUNT_MERGES], [MARK_SHARED]),
    migrations.RemoveField("dependency", "is_shared"),
]

# Waits join steps in one journal.

WAIT_COLUMNS = ["kind", "started_at", "deadline", "children", "event_id", "scope", "event_names"]
LISTED = ", ".join(WAIT_COLUMNS)
ITS_WAIT = (
    "FROM moul_wait WHERE moul_wait.job_id = moul_step.job_id AND moul_wait.name = moul_step.name"
)
OF_ITS_JOB = "(SELECT {} FROM moul_job WHERE moul_job.id = reached.job_id)"
IS_LATEST = f"name = COALESCE({OF_ITS_JOB.format('wait_step')}, '')"

COPIED = ", ".join(f"{name} = (SELECT {name} {ITS_WAIT})" for name in WAIT_COLUMNS)
WITH_NAMES = LISTED.replace("event_names", "COALESCE(event_names, '[]')")

JOIN_WAITS: list[Any] = [
    f"UPDATE moul_step SET {COPIED} WHERE EXISTS (SELECT 1 {ITS_WAIT})",
    # A wait with no answer comes last. One that a job left behind, as its code changed, is dropped.
    f"""INSERT INTO moul_step (job_id, position, name, value, types, run_when, {LISTED})
    SELECT job_id, 0, name, 'null', '{{}}',
        COALESCE({OF_ITS_JOB.format("run_when")}, 'completed'), {LISTED}
    FROM moul_wait AS reached
    WHERE NOT EXISTS (SELECT 1 FROM moul_step WHERE job_id = reached.job_id AND name = reached.name)
    AND ({IS_LATEST} OR id = (SELECT MAX(id) FROM moul_wait WHERE job_id = reached.job_id))
    ORDER BY id""",
    "UPDATE moul_step SET position = id",
    # Attempts now count afresh as a wait begins, and only a job that was attempted has a journal.
    """UPDATE moul_job SET attempt = 0
    WHERE waits_for IS NOT NULL AND state IN ('scheduled', 'waiting')""",
    """UPDATE moul_job SET attempted_at = inserted_at
    WHERE attempted_at IS NULL AND id IN (SELECT job_id FROM moul_step)""",
]
PART_WAITS: list[Any] = [
    f"""INSERT INTO moul_wait (job_id, name, {LISTED})
    SELECT job_id, name, {WITH_NAMES} FROM moul_step WHERE started_at IS NOT NULL""",
    """DELETE FROM moul_step
    WHERE finished_at IS NULL OR kind IN ('failure', 'patch', 'undo', 'cursor')""",
]

JOURNAL = [
    *add_fields(
        "job", run_id=NameField(max_length=64, null=True, help_text="Set by a restart or a rerun.")
    ),
    migrations.AddField(
        "step",
        "position",
        models.BigIntegerField(
            default=0, help_text="The order in which the handler got its answers."
        ),
        preserve_default=False,
    ),
    *add_fields(
        "step",
        kind=NameField(max_length=8, default="step", db_default="step"),
        error=NameField(
            max_length=255, null=True, help_text="A failure or a failed child, in a line."
        ),
        started_at=MomentField(null=True),
        deadline=MomentField(null=True),
        children=models.IntegerField(null=True, help_text="How many it enqueued."),
        run_when=NameField(max_length=9, null=True, help_text="What it needs of its children."),
        event_id=models.BigIntegerField(null=True, help_text="The event that it took."),
        scope=NameField(max_length=190, null=True),
        event_names=JSONTextField(null=True),
        prepared=AnyTextField(null=True, help_text="An undo's job, until that is dropped."),
        types=AnyTextField(null=True, help_text="How its value must be read."),
    ),
    *add_fields(
        "dependency",
        kept_worker=NameField(max_length=190, null=True),
        kept_error=NameField(max_length=255, null=True),
        kept_result=AnyTextField(null=True),
    ),
    migrations.AlterField(
        "job",
        "waits_for",
        NameField(
            max_length=8, null=True, help_text="What it waits for: sleep, event, children or code."
        ),
    ),
    migrations.AlterField(
        "step",
        "finished_at",
        MomentField(null=True, help_text="Empty while a wait has no stored answer."),
    ),
    migrations.RunSQL(JOIN_WAITS, PART_WAITS),
    migrations.RemoveConstraint("step", "moul_step_once"),
    migrations.DeleteModel("Wait"),
    migrations.AddConstraint(
        "step", models.UniqueConstraint(name="moul_journal", fields=("job", "position"))
    ),
    migrations.AddIndex(
        "step",
        PartialIndex(
            name="moul_events_taken",
            only=models.Q(event_id__isnull=False),
            fields=["job", "event_id"],
        ),
    ),
    migrations.AddIndex(
        "step",
        PartialIndex(
            name="moul_waits_by_start",
            only=models.Q(started_at__isnull=False),
            fields=["started_at"],
        ),
    ),
]

# Events are kept for the waits that were under way, and remembered across a restart.

EVENTS = [
    *add_fields("event", number=models.BigIntegerField(default=UNNUMBERED, db_default=UNNUMBERED)),
    *add_fields("subscription", taken_through=models.BigIntegerField(default=0, db_default=0)),
    migrations.RemoveConstraint("event", "moul_event_once"),
    migrations.AddConstraint(
        "event", models.UniqueConstraint(name="moul_event_once", fields=("unique_key", "topic"))
    ),
    migrations.RemoveIndex("event", "moul_events_of"),
    migrations.AddIndex(
        "event", models.Index(name="moul_events_of", fields=["topic", "number", "emitted_at", "id"])
    ),
    create_table("PastWait", "moul_past_wait", started_at=MomentField(), ended_at=MomentField()),
    create_table(
        "Taken",
        "moul_taken",
        job=key_to_job("+"),
        topic=NameField(max_length=32),
        event_id=models.BigIntegerField(null=True),
        through=models.BigIntegerField(null=True),
    ),
    migrations.AddIndex(
        "taken", models.Index(name="moul_taken_by", fields=["job", "topic", "event_id"])
    ),
]

STREAMS = [
    create_table(
        "Chunk",
        "moul_chunk",
        job=key_to_job("chunks"),
        number=models.BigIntegerField(),
        step=NameField(max_length=190, null=True),
        position=models.IntegerField(),
        value=AnyTextField(null=True),
    ),
    migrations.AddConstraint(
        "chunk", models.UniqueConstraint(name="moul_chunk_once", fields=("job", "number"))
    ),
]

CELERY = [
    create_table(
        "CeleryValue",
        "moul_celery_value",
        id=NameField(max_length=190, primary_key=True, serialize=False),
        data=models.BinaryField(),
        chord=NameField(max_length=190, null=True, help_text="The chord that it is a part of."),
        expires_at=MomentField(null=True, db_index=True),
    ),
    migrations.AddIndex(
        "celeryvalue",
        PartialIndex(name="moul_chord_parts", only=models.Q(chord__isnull=False), fields=["chord"]),
    ),
]


class Migration(migrations.Migration):
    dependencies = [("django_moul", "0002_release_0_2")]

    operations = [
        # Masking is slow, so it comes before any change of the schema has locked the jobs' table.
        *FAILURES,
        *RECHECKS,
        *SCHEDULES,
        *UNIQUE_JOBS,
        *JOURNAL,
        *EVENTS,
        *STREAMS,
        *CELERY,
    ]
