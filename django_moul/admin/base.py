"""What the pages share: permissions, rendering, the admin's log, and acting only once."""

import hashlib
import secrets
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from django.contrib import admin, messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.core.exceptions import BadRequest, PermissionDenied
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path

from django_moul.models import Job
from django_moul.operate import submissions

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin

Report = tuple[bool, str]  # Whether an action changed anything, and in words what it did.

REPEAT_WAIT_SECONDS = 20  # How long a second click waits to learn what the first one did.
REPEAT_POLL_SECONDS = 0.1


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
        """Refuse a user who lacks this or the view permission, and text that no job can hold."""
        if not self.has_view_permission(request):
            raise PermissionDenied
        if permission and not self.may(request, permission):
            raise PermissionDenied
        fields = [*request.GET.lists(), *request.POST.lists()]
        if "\0" in request.path or any("\0" in text for _, texts in fields for text in texts):
            raise BadRequest("No job has NUL in a name.")

    def get_urls(self) -> list[URLPattern]:
        urls = self.pages()
        # Under ATOMIC_REQUESTS, a bulk action's chunks would be one transaction, and a second
        # click could not see that the first had begun.
        for url in urls:
            for alias in connections:
                transaction.non_atomic_requests(alias)(url.callback)
        return urls

    def pages(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.changelist_view)
        return [path("", view, name=f"django_moul_{self.opts.model_name}_changelist")]

    def render(self, request: HttpRequest, template: str, **context: Any) -> TemplateResponse:
        """A form that must not act twice includes `once.html`, which holds the nonce."""
        request.current_app = self.admin_site.name
        ours = {"opts": self.opts, "nonce": secrets.token_hex(16)}
        context = self.admin_site.each_context(request) | ours | context
        return TemplateResponse(request, f"admin/django_moul/{template}.html", context)

    def perform(
        self,
        request: HttpRequest,
        subject: str,
        action: Callable[[], Report],
        *,
        job_id: str | None = None,
        flag: int = CHANGE,
    ) -> HttpResponse:
        """Act, and tell the user and the log what came of it. A repeat only tells the user."""

        def act_and_log() -> Report:
            # The entry comes first, as a long action may outlive its request.
            entry = _log_entry(request, self.model, job_id, subject, flag)
            entry.change_message = "Started; it may have been done only in part."
            entry.save()
            has_changed, entry.change_message = action()
            entry.save()
            return has_changed, entry.change_message

        has_changed, text = _once(request, act_and_log)
        self.message_user(request, text, messages.SUCCESS if has_changed else messages.WARNING)
        return HttpResponseRedirect(request.get_full_path())


def is_refresh(request: HttpRequest) -> bool:
    """Whether the page's script is asking for just the part that it keeps up to date."""
    return "X-Moul-Refresh" in request.headers


def is_repeat(request: HttpRequest) -> bool:
    """Whether this form has been sent before, so that `perform` will not act on it."""
    key = _key(request)
    return key is not None and submissions.exists(key)


def add_to_history(request: HttpRequest, ids: Iterable[str], text: str) -> None:
    entries = [_log_entry(request, Job, job_id, job_id, CHANGE) for job_id in ids]
    for entry in entries:
        entry.change_message = text
    LogEntry.objects.bulk_create(entries)


def _log_entry(
    request: HttpRequest, model: type[Any], object_id: str | None, subject: str, flag: int
) -> LogEntry:
    return LogEntry(
        user_id=request.user.pk,
        content_type=get_content_type_for_model(model),
        object_id=object_id,
        object_repr=subject[:200],
        action_flag=flag,
    )


def _key(request: HttpRequest) -> str | None:
    """The same for each click on one button of one page, and different for any other."""
    if "nonce" not in request.POST:
        return None
    fields = sorted(field for field in request.POST.lists() if field[0] != "csrfmiddlewaretoken")
    form = ascii([request.user.pk, request.get_full_path(), fields])
    return hashlib.sha256(form.encode()).hexdigest()


def _once(request: HttpRequest, action: Callable[[], Report]) -> Report:
    """A browser shows only the answer to the second click, so that must tell of the first."""
    key = _key(request)
    if key is None:
        return action()
    if not submissions.begin(key):
        return _await_report(key)
    try:
        report = action()
    except BaseException:
        submissions.forget(key)
        raise
    submissions.finish(key, report)
    return report


def _await_report(key: str) -> Report:
    deadline = time.monotonic() + REPEAT_WAIT_SECONDS
    while time.monotonic() < deadline and submissions.exists(key):
        report = submissions.report_of(key)
        if report:
            return report[0], report[1]
        time.sleep(REPEAT_POLL_SECONDS)
    return False, "That was sent twice, and the first has not reported back. It was not repeated."
