from typing import Any

from django.db import migrations, models
from django.utils import timezone

import django_moul.fields
from django_moul.core.failures import cause_of
from django_moul.masking import MASK, Masker

JOBS_READ_AT_ONCE = 200  # Each may bring a megabyte of arguments.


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


class Migration(migrations.Migration):
    dependencies = [
        ("django_moul", "0002_release_0_2"),
    ]

    operations = [
        # This comes first, so that no change of the schema has yet locked the jobs' table.
        migrations.RunPython(mask_causes, migrations.RunPython.noop),
        migrations.RunSQL(
            [
                """INSERT INTO moul_recheck (kind, subject, due_at)
                SELECT kind, subject, due_at FROM moul_event_recheck"""
            ],
            reverse_sql=[
                """INSERT INTO moul_event_recheck (kind, subject, due_at)
                SELECT kind, subject, due_at FROM moul_recheck WHERE kind IN ('topic', 'waiter')""",
                "DELETE FROM moul_recheck WHERE kind IN ('topic', 'waiter')",
            ],
        ),
        migrations.DeleteModel(name="EventRecheck"),
        migrations.AddIndex(
            model_name="recheck",
            index=models.Index(fields=["kind", "due_at"], name="moul_rechecks_by_kind"),
        ),
        migrations.RunPython(carry_over_ticks, remove_blank_schedules),
        migrations.DeleteModel(name="Tick"),
        migrations.AddField(
            model_name="schedule",
            name="tick_job_id",
            field=django_moul.fields.NameField(
                help_text="The last job that a tick made.", max_length=64, null=True
            ),
        ),
        migrations.AddField(
            model_name="schedule",
            name="tick_digest",
            field=django_moul.fields.NameField(
                help_text="What that job was asked to do.", max_length=32, null=True
            ),
        ),
        migrations.AlterField(
            model_name="total",
            name="run_histogram",
            field=django_moul.fields.JSONTextField(help_text="See `store.totals`.", null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="merges",
            field=models.IntegerField(
                help_text="The other enqueues whose work it does.", null=True
            ),
        ),
        migrations.AddField(
            model_name="job",
            name="superseded_by",
            field=django_moul.fields.NameField(
                help_text="The newer debounced job that started in its place.",
                max_length=64,
                null=True,
            ),
        ),
        migrations.RunSQL(
            [
                """UPDATE moul_job SET merges = (
                    SELECT COUNT(*) FROM moul_dependency
                    WHERE upstream_id = moul_job.id AND is_shared
                ) WHERE id IN (SELECT upstream_id FROM moul_dependency WHERE is_shared)"""
            ],
            reverse_sql=[
                """UPDATE moul_dependency SET is_shared = TRUE WHERE step IS NOT NULL
                AND upstream_id IN (SELECT id FROM moul_job WHERE merges > 0)"""
            ],
        ),
        migrations.RemoveField(model_name="dependency", name="is_shared"),
        migrations.RemoveIndex(model_name="job", name="moul_failed"),
        migrations.AddField(
            model_name="job",
            name="failed_at",
            field=django_moul.fields.MomentField(
                help_text="When its last error was recorded.", null=True
            ),
        ),
        migrations.RunSQL(
            [
                """UPDATE moul_job SET failed_at = COALESCE(discarded_at, attempted_at, inserted_at)
                WHERE cause IS NOT NULL AND state != 'completed'"""
            ],
            reverse_sql=[],
        ),
        migrations.AddIndex(
            model_name="job",
            index=django_moul.fields.PartialIndex(
                name="moul_failed",
                only=models.Q(state="discarded")
                | models.Q(state="retryable")
                | models.Q(cause__isnull=False),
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
        ),
        migrations.CreateModel(
            name="CeleryValue",
            fields=[
                (
                    "id",
                    django_moul.fields.NameField(max_length=190, primary_key=True, serialize=False),
                ),
                ("data", models.BinaryField()),
                (
                    "chord",
                    django_moul.fields.NameField(
                        help_text="The chord that it is a part of.", max_length=190, null=True
                    ),
                ),
                ("expires_at", django_moul.fields.MomentField(db_index=True, null=True)),
            ],
            options={
                "db_table": "moul_celery_value",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    django_moul.fields.PartialIndex(
                        fields=["chord"],
                        name="moul_chord_parts",
                        only=models.Q(("chord__isnull", False)),
                    )
                ],
            },
        ),
    ]
