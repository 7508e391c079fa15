"""What the pages share: permissions, rendering and the admin log."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from django.contrib import admin, messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.core.exceptions import BadRequest, PermissionDenied
from django.db import transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path

from django_moul.models import Job, alias

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Job]
else:
    ModelAdmin = admin.ModelAdmin


class ReadOnlyAdmin(ModelAdmin):
    """Jobs change only through actions, and Job's permissions govern every page."""

    def may(self, request: HttpRequest, permission: str) -> bool:
        return request.user.has_perm(f"django_moul.{permission}")

    def has_view_permission(self, request: HttpRequest, obj: Job | None = None) -> bool:
        return self.may(request, "view_job") or self.may(request, "change_job")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Job | None = None) -> bool:
        return False

    def require(self, request: HttpRequest, permission: str = "") -> None:
        if not self.has_view_permission(request):
            raise PermissionDenied
        if permission and not self.may(request, permission):
            raise PermissionDenied
        if any(
            "\0" in text
            for text in (request.path, *request.GET.dict().values(), *request.POST.dict().values())
        ):
            raise BadRequest("No job has NUL in a name.")

    def get_urls(self) -> list[URLPattern]:
        urls = self.pages()
        for url in urls:  # Under ATOMIC_REQUESTS, a bulk action's batches would be one transaction.
            transaction.non_atomic_requests(alias())(url.callback)
        return urls

    def pages(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.changelist_view)
        return [path("", view, name=f"django_moul_{self.opts.model_name}_changelist")]

    def render(self, request: HttpRequest, template: str, **context: Any) -> TemplateResponse:
        request.current_app = self.admin_site.name
        context = self.admin_site.each_context(request) | {"opts": self.opts} | context
        return TemplateResponse(request, f"admin/django_moul/{template}.html", context)

    def perform(
        self,
        request: HttpRequest,
        subject: str,
        action: Callable[[], tuple[bool, str]],
        *,
        job_id: str | None = None,
        flag: int = CHANGE,
    ) -> HttpResponse:
        """Log an action, then tell the user and the log whether it changed anything, and what."""
        entry = LogEntry.objects.create(  # First, as a long action may outlive its request.
            user_id=request.user.pk,  # type: ignore[misc]  # The admin lets in no anonymous user.
            content_type=get_content_type_for_model(self.model),
            object_id=job_id,
            object_repr=subject[:200],
            action_flag=flag,
            change_message="Started; it may have been done only in part.",
        )
        has_changed, entry.change_message = action()
        entry.save()
        level = messages.SUCCESS if has_changed else messages.WARNING
        self.message_user(request, entry.change_message, level)
        return HttpResponseRedirect(request.get_full_path())
