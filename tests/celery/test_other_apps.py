"""django-celery-results keeps the results, and django-celery-beat's own process sends a task."""

import pytest
from celery import chord
from django.apps import apps
from django.core.management import call_command

from tests.celery import project
from tests.events import happened, record, until

pytest.importorskip("django_celery_beat")
pytest.importorskip("django_celery_results")


def set_up():
    call_command("migrate", verbosity=0)
    interval = apps.get_model("django_celery_beat.IntervalSchedule")
    apps.get_model("django_celery_beat.PeriodicTask").objects.create(
        name="tick",
        task=project.echo.name,
        args='["tick"]',
        interval=interval.objects.create(every=1, period="seconds"),
    )


def send_tasks():
    whole = chord([project.add.s(1), project.die_and_return.s("part")], project.echo.s()).delay()
    lost = project.die.delay("lost")
    outcomes = [whole.get(timeout=60), type(lost.get(timeout=60, propagate=False)).__name__]
    stored = apps.get_model("django_celery_results.TaskResult").objects.get(task_id=lost.id)
    record("outcomes", value=[*outcomes, stored.status])


@pytest.mark.slow
def test_both_apps_work_unchanged(site, tmp_path):
    others = ["django_celery_beat", "django_celery_results"]
    settings = {
        "INSTALLED_APPS": [
            "django.contrib.contenttypes",
            "django.contrib.auth",
            "django_moul",
            *others,
        ],
        "ROOT_URLCONF": None,
        "DATABASES": {
            "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{tmp_path}/db"}
        },
        "CELERY_BEAT_SCHEDULER": "django_celery_beat.schedulers:DatabaseScheduler",
        "env": {"CELERY_RESULT_BACKEND": "django-db"},
    }
    assert site.call(set_up, **settings).wait(60) == 0
    worker = site.worker("--processes", "1", **settings)
    site.python("-m", "celery", "--app", f"{project.__name__}.app", "beat", **settings)
    assert site.call(send_tasks, **settings).wait(90) == 0
    assert happened("outcomes", value=[[2, "part"], "WorkerLostError", "FAILURE"])
    until(lambda: happened("echo", value="tick"))
    assert "keep `celery beat` running" in worker.output
