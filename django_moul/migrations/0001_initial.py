import django.db.models.deletion
from django.db import migrations, models

import django_moul.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Lock",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
            ],
            options={
                "db_table": "moul_lock",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Node",
            fields=[
                (
                    "id",
                    django_moul.fields.NameField(max_length=64, primary_key=True, serialize=False),
                ),
                ("host", django_moul.fields.NameField(max_length=255)),
                ("pid", models.IntegerField(null=True)),
                ("concurrency", models.IntegerField()),
                ("started_at", django_moul.fields.MomentField()),
                ("lease_ends", models.FloatField()),
                (
                    "queues",
                    django_moul.fields.JSONTextField(
                        help_text="Names and caps; empty for every queue."
                    ),
                ),
                (
                    "workers",
                    django_moul.fields.JSONTextField(help_text="Names and signature checksums."),
                ),
            ],
            options={
                "db_table": "moul_node",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Pause",
            fields=[
                (
                    "gate",
                    django_moul.fields.NameField(max_length=40, primary_key=True, serialize=False),
                ),
                ("queue", django_moul.fields.NameField(max_length=100)),
                ("worker", django_moul.fields.NameField(max_length=190, null=True)),
                ("paused_at", django_moul.fields.MomentField()),
            ],
            options={
                "db_table": "moul_pause",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Recheck",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("kind", django_moul.fields.NameField(max_length=9)),
                ("subject", django_moul.fields.NameField(max_length=64)),
                ("due_at", django_moul.fields.MomentField(db_index=True)),
            ],
            options={
                "db_table": "moul_recheck",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Tick",
            fields=[
                (
                    "schedule",
                    django_moul.fields.NameField(max_length=32, primary_key=True, serialize=False),
                ),
                ("latest", models.FloatField()),
                ("job_id", django_moul.fields.NameField(max_length=64, null=True)),
            ],
            options={
                "db_table": "moul_tick",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                (
                    "id",
                    django_moul.fields.NameField(max_length=64, primary_key=True, serialize=False),
                ),
                (
                    "sequence",
                    models.BigIntegerField(help_text="Enqueue order, in nanoseconds since 1970."),
                ),
                (
                    "state",
                    django_moul.fields.NameField(
                        choices=[
                            ("available", "Available"),
                            ("scheduled", "Scheduled"),
                            ("waiting", "Waiting"),
                            ("executing", "Executing"),
                            ("retryable", "Retryable"),
                            ("completed", "Completed"),
                            ("discarded", "Discarded"),
                        ],
                        max_length=9,
                    ),
                ),
                ("queue", django_moul.fields.NameField(max_length=100)),
                ("worker", django_moul.fields.NameField(max_length=190)),
                ("priority", models.IntegerField()),
                ("attempt", models.IntegerField(db_default=0, default=0)),
                ("max_attempts", models.IntegerField()),
                ("timeout", models.FloatField(null=True)),
                ("inserted_at", django_moul.fields.MomentField()),
                ("scheduled_at", django_moul.fields.MomentField()),
                ("expires_at", django_moul.fields.MomentField(null=True)),
                ("attempted_at", django_moul.fields.MomentField(null=True)),
                ("attempted_by", django_moul.fields.NameField(max_length=64, null=True)),
                ("completed_at", django_moul.fields.MomentField(null=True)),
                ("discarded_at", django_moul.fields.MomentField(null=True)),
                ("cancelled_at", django_moul.fields.MomentField(null=True)),
                (
                    "claim",
                    models.BigIntegerField(
                        help_text="Only its holder may record an outcome.", null=True
                    ),
                ),
                (
                    "watched",
                    models.BooleanField(
                        db_default=False,
                        default=False,
                        help_text="Others act on this job's outcome.",
                    ),
                ),
                ("unique_key", django_moul.fields.NameField(max_length=32, null=True)),
                (
                    "gate",
                    django_moul.fields.NameField(
                        help_text="The limit or pause it passes through.", max_length=40, null=True
                    ),
                ),
                (
                    "run_when",
                    django_moul.fields.NameField(
                        help_text="What it needs of its upstream jobs.", max_length=9, null=True
                    ),
                ),
                (
                    "error",
                    django_moul.fields.NameField(
                        help_text="The last error, in a line.", max_length=255, null=True
                    ),
                ),
                (
                    "cause",
                    django_moul.fields.NameField(
                        help_text="That line without its particulars.", max_length=190, null=True
                    ),
                ),
                ("tags", django_moul.fields.JSONTextField(default=list)),
                ("meta", django_moul.fields.JSONTextField(default=dict)),
                ("progress", django_moul.fields.JSONTextField(null=True)),
                ("args", django_moul.fields.JSONTextField(default=dict)),
                ("result", django_moul.fields.JSONTextField(null=True)),
                ("errors", django_moul.fields.JSONTextField(default=list)),
            ],
            options={
                "db_table": "moul_job",
                "permissions": [("manage_queues", "Can pause queues and run schedules")],
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["sequence"], name="moul_newest"),
                    django_moul.fields.PartialIndex(
                        fields=["queue", "priority", "scheduled_at", "sequence"],
                        name="moul_available",
                        only=models.Q(("state", "available")),
                    ),
                    django_moul.fields.PartialIndex(
                        fields=["state", "scheduled_at", "queue"],
                        name="moul_later",
                        only=models.Q(
                            ("state", "scheduled"), ("state", "retryable"), _connector="OR"
                        ),
                    ),
                    django_moul.fields.PartialIndex(
                        fields=["state", "queue", "scheduled_at"],
                        name="moul_waiting",
                        only=models.Q(
                            ("state", "waiting"),
                            ("state", "scheduled"),
                            ("state", "retryable"),
                            _connector="OR",
                        ),
                    ),
                    django_moul.fields.PartialIndex(
                        fields=["claim"],
                        name="moul_executing",
                        only=models.Q(("state", "executing")),
                    ),
                    django_moul.fields.PartialIndex(
                        fields=["worker", "completed_at"],
                        name="moul_completed",
                        only=models.Q(("state", "completed")),
                    ),
                    django_moul.fields.PartialIndex(
                        fields=["state", "worker", "cause", "queue", "discarded_at"],
                        name="moul_failed",
                        only=models.Q(
                            ("state", "discarded"), ("state", "retryable"), _connector="OR"
                        ),
                    ),
                    django_moul.fields.PartialIndex(
                        fields=["unique_key"],
                        name="moul_unique",
                        only=models.Q(("unique_key__isnull", False)),
                    ),
                    django_moul.fields.PartialIndex(
                        fields=["gate", "state", "queue", "priority", "scheduled_at", "sequence"],
                        name="moul_gated",
                        only=models.Q(("gate__isnull", False)),
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="DeadLetter",
            fields=[],
            options={
                "proxy": True,
                "default_permissions": (),
                "indexes": [],
                "constraints": [],
            },
            bases=("django_moul.job",),
        ),
        migrations.CreateModel(
            name="Overview",
            fields=[],
            options={
                "verbose_name_plural": "overview",
                "proxy": True,
                "default_permissions": (),
                "indexes": [],
                "constraints": [],
            },
            bases=("django_moul.job",),
        ),
        migrations.CreateModel(
            name="RateUse",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("gate", django_moul.fields.NameField(max_length=40)),
                ("claim", models.BigIntegerField(db_index=True)),
                ("ends", models.FloatField()),
            ],
            options={
                "db_table": "moul_rate_use",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [models.Index(fields=["gate", "ends"], name="moul_rate_window")],
            },
        ),
        migrations.CreateModel(
            name="Total",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("minute", models.IntegerField()),
                ("queue", django_moul.fields.NameField(max_length=100)),
                ("worker", django_moul.fields.NameField(max_length=190)),
                ("completed", models.BigIntegerField()),
                ("failed", models.BigIntegerField()),
                ("run_seconds", models.FloatField()),
                ("wait_seconds", models.FloatField()),
            ],
            options={
                "db_table": "moul_total",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "constraints": [
                    models.UniqueConstraint(
                        fields=("minute", "queue", "worker"), name="moul_total_once"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Dependency",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("upstream_id", django_moul.fields.NameField(max_length=64)),
                (
                    "outcome",
                    django_moul.fields.NameField(
                        help_text="pending, completed, discarded or deleted", max_length=9
                    ),
                ),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="dependencies",
                        to="django_moul.job",
                    ),
                ),
            ],
            options={
                "db_table": "moul_dependency",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["job", "outcome"], name="moul_upstream_of"),
                    models.Index(fields=["upstream_id", "outcome"], name="moul_dependants_of"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Step",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", django_moul.fields.NameField(max_length=190)),
                ("finished_at", django_moul.fields.MomentField()),
                ("value", django_moul.fields.JSONTextField(null=True)),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="steps",
                        to="django_moul.job",
                    ),
                ),
            ],
            options={
                "db_table": "moul_step",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "constraints": [
                    models.UniqueConstraint(fields=("job", "name"), name="moul_step_once")
                ],
            },
        ),
    ]
