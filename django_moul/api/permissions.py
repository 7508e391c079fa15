"""Who may call the API: the holder of the admin key, or a user with the matching permission."""

from typing import Any

from django.contrib.auth import get_permission_codename
from django.utils.crypto import constant_time_compare
from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import AuthenticationFailed, NotAuthenticated, PermissionDenied
from rest_framework.permissions import BasePermission
from rest_framework.request import Request

from django_moul import conf, validation
from django_moul.models import Job
from django_moul.operate import references

HEADER = "X-Admin-Key"

_NEEDS = {
    "list": "view_job",
    "retrieve": "view_job",
    "list_steps": "view_job",
    "metrics": "view_job",
    "create": "add_job",
    "retry": "change_job",
    "cancel": "change_job",
    "retry_jobs": "change_job",
    "destroy": "delete_job",
    "emit": "emit_events",
    "list_schedules": "view_job",
    "schedule": "manage_queues",
    "unschedule": "manage_queues",
}


class AdminKey(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[None, None] | None:
        if (given := request.headers.get(HEADER)) is None:
            return None
        key = conf.settings().admin_key
        # Servers read headers as Latin-1, so this gives back the bytes that were sent.
        if not key or not constant_time_compare(given.encode("latin-1", "backslashreplace"), key):
            raise AuthenticationFailed(f"The {HEADER} is wrong.")
        return None, None

    def authenticate_header(self, request: Request) -> str:
        return HEADER


class Guard(BasePermission):
    def has_permission(self, request: Request, view: Any) -> bool:
        if has_key(request):
            return True
        user: Any = request.user
        if not (user and user.is_authenticated):
            raise NotAuthenticated(f"Send the {HEADER} header, or authenticate as a user.")
        if view.action in _NEEDS:  # Any other method goes on to be refused as such.
            permission = f"{Job._meta.app_label}.{_NEEDS[view.action]}"
            if not (hasattr(user, "has_perm") and user.has_perm(permission)):
                raise PermissionDenied(f"This needs the permission {permission}.")
        return True


def check_may_enqueue(request: Request, worker: str, has_meta: bool) -> None:
    """Before the name is looked up, so that a user learns nothing of the other workers."""
    if has_key(request):
        return
    if has_meta and conf.settings().middleware:  # Or a user could choose the job's tenant.
        raise PermissionDenied(f"Middleware acts on meta, so setting it needs the {HEADER}.")
    if worker not in (allowed := conf.settings().api_workers):
        nearest = validation.hint(worker, allowed)
        raise PermissionDenied(f"{worker!r:.200} is not in MOUL['API_WORKERS'].{nearest}")


def check_may_choose_scope(request: Request) -> None:
    if not has_key(request):  # Or a user could reach another tenant's jobs.
        raise PermissionDenied(f"Choosing a scope needs the {HEADER}.")


def has_key(request: Request) -> bool:
    return isinstance(request.successful_authenticator, AdminKey)


def check_may_delete(request: Request, job: Job) -> None:
    """As in the admin, a user must be allowed to delete the project's rows that go with the job."""
    if has_key(request):
        return
    for relation, rows in references.referring_rows([job.id]):
        model = rows.model._meta
        permission = f"{model.app_label}.{get_permission_codename('delete', model)}"
        on_delete = getattr(relation.on_delete, "__name__", "")
        cascades = on_delete.endswith("CASCADE") and not model.auto_created
        if cascades and not request.user.has_perm(permission) and rows.exists():
            kind = model.verbose_name_plural
            raise PermissionDenied(f"This would delete {kind} too, which needs {permission}.")
