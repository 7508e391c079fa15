"""Django's stock database settings or, for a tuned trial, the fastest that are still safe."""

import dj_database_url

from benchmarks.trial import current

trial = current()

SECRET_KEY = "benchmark"
INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth", "benchmarks"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {"default": dj_database_url.parse(trial.url, conn_max_age=None if trial.tuned else 0)}

if trial.tuned and trial.on_sqlite:
    DATABASES["default"]["OPTIONS"] = {
        "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL",
        "transaction_mode": "IMMEDIATE",
        "timeout": 20,
    }

if trial.peer == "django_tasks_db":
    INSTALLED_APPS += ["django_tasks_db"]
    TASKS = {"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}}
elif trial.peer == "django_absurd":
    INSTALLED_APPS += ["django_absurd"]
    TASKS = {"default": {"BACKEND": "django_absurd.backends.AbsurdBackend"}}
elif trial.peer == "potatoq":
    INSTALLED_APPS += ["potatoq.contrib.django"]
    POTATOQ = {"imports": ["benchmarks.peers.potatoq"]}
elif trial.peer.startswith("moul"):
    INSTALLED_APPS += ["django_moul"]
    MOUL = {"IMPORTS": [f"benchmarks.peers.{trial.peer}"]}
    if trial.peer == "moul_celery":
        MOUL["CELERY_APP"] = "benchmarks.peers.moul_celery.app"
    if trial.peer == "moul_tasks":
        TASKS = {"default": {"BACKEND": "django_moul.backend.MoulBackend"}}
