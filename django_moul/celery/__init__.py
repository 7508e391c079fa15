"""Celery's tasks, unchanged. Only a site that sets MOUL["CELERY_APP"] imports this.

Celery's own code sends, runs and links the tasks. We stand in for what is around it:

    transport  the broker            backend   the result store
    workers    the pool              beat      `celery beat`
    control    the workers' replies  process   `celery worker`, as it starts and stops
"""

from celery.app.backends import BACKEND_ALIASES
from kombu.transport import TRANSPORT_ALIASES

from django_moul.jobs import registry


def install() -> None:
    """Give "moul://" its meaning, and let each task be found as a worker."""
    TRANSPORT_ALIASES["moul"] = f"{__name__}.transport:Transport"
    BACKEND_ALIASES["moul"] = f"{__name__}.backend:Backend"
    from django_moul.celery import app, workers

    app.get().set_default()  # Celery's current app is known only to the thread that made it.
    registry.finders.append(workers.find)
