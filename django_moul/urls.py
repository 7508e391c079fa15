"""Mount with `path("api/moul/", include("django_moul.urls"))`."""

from collections.abc import Callable
from typing import Any

from django.db import connections, transaction
from django.http import HttpResponseBase
from django.urls import URLPattern, re_path
from django.views.decorators.cache import never_cache

from django_moul.api.views import JobViewSet
from django_moul.watch.views import watch

_QUEUE = "(?P<queue>[^/]+)"
_JOB = f"{_QUEUE}/records/(?P<id>[^/]+)"


def _route(pattern: str, name: str, **actions: Any) -> URLPattern:
    return _path(pattern, name, JobViewSet.as_view(actions))


def _path(pattern: str, name: str, view: Callable[..., HttpResponseBase]) -> URLPattern:
    # A cache knows nothing of the admin key, and would hand the answer to anyone.
    view = never_cache(view)
    # ATOMIC_REQUESTS would join a bulk retry's batches into one long transaction.
    for alias in connections:
        view = transaction.non_atomic_requests(alias)(view)
    return re_path(f"^{pattern}/?$", view, name=name)


app_name = "moul"
urlpatterns = [
    _route("events", "events", post="emit"),
    _route("schedules", "schedules", get="list_schedules", post="schedule", delete="unschedule"),
    _route("metrics", "metrics", get="metrics"),
    _route(f"{_QUEUE}/records", "records", get="list", post="create"),
    _route(_JOB, "record", get="retrieve", delete="destroy"),
    _route(f"{_JOB}/steps", "steps", get="list_steps"),
    _route(f"{_JOB}/retry", "retry", post="retry"),
    _route(f"{_JOB}/cancel", "cancel", post="cancel"),
    _route(f"{_QUEUE}/retry-jobs", "retry-jobs", post="retry_jobs"),
    _path("watch/(?P<token>[^/]+)", "watch", watch),  # Last, since a queue may be named "watch".
]
