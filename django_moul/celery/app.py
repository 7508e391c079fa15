"""The project's Celery app."""

from functools import lru_cache
from pkgutil import resolve_name

from celery import Celery
from django.core.exceptions import ImproperlyConfigured

from django_moul import conf

NEVER = 10**15  # Tasks between the times that Celery closes Django's connections.


def get() -> Celery:
    return _at(conf.parse().celery_app)


def load_tasks() -> None:
    """Import the tasks and run Django's checks, as a Celery worker does. This acts only once."""
    app = get()
    # A node resets connections between jobs, at far less cost than connecting again.
    app.conf["CELERY_DB_REUSE_MAX"] = NEVER
    app.loader.init_worker()


@lru_cache(maxsize=1)
def _at(path: str) -> Celery:
    try:
        app = resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise ImproperlyConfigured(f"MOUL['CELERY_APP']: cannot import {path}: {error}") from error
    if not isinstance(app, Celery):
        raise ImproperlyConfigured(
            f"MOUL['CELERY_APP'] must name a Celery app, as in 'proj.celery.app', not {app!r:.100}."
        )
    return app
