"""The settings and the Celery app of the worker that Celery's own tests talk to."""

import os

import dj_database_url
from celery.app.backends import BACKEND_ALIASES
from celery.contrib.testing.app import TestApp

SECRET_KEY = "test"
INSTALLED_APPS = ["django_moul"]
DATABASES = {"default": dj_database_url.parse(os.environ["SUITE_DATABASE"])}
MOUL = {"CELERY_APP": f"{__name__}.app"}

IS_OURS = os.environ["TEST_BROKER"] == "moul://"
if IS_OURS:
    # A quarter of the tests skip themselves unless the backend's URL starts with "redis".
    BACKEND_ALIASES["redis"] = "django_moul.celery.backend:Backend"

config = {
    "broker_url": os.environ["TEST_BROKER"],
    "result_backend": os.environ["TEST_BACKEND"],
    "result_extended": True,
    "imports": ["t.integration.tasks", "celery.contrib.testing.tasks"],
}
app = TestApp(config=config, enable_logging=True)


@app.on_after_finalize.connect
def register_class_based_task(**kwargs):
    from t.integration.tasks import ClassBasedAutoRetryTask

    app.register_task(ClassBasedAutoRetryTask())
