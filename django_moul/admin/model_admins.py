"""The pages as an admin site knows them.

Django imports this into every process of a site, and few of those will ever show a page. So each
view imports the module that does its work when it is first called.
"""

from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern

from django_moul.admin.base import ReadOnlyAdmin
from django_moul.models import Job


class OverviewAdmin(ReadOnlyAdmin):
    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        from django_moul.admin import overview

        return overview.view(self, request)


class JobAdmin(ReadOnlyAdmin):
    # These two serve a project's `autocomplete_fields`, which find a job by its whole id.
    search_fields = ("id",)
    ordering = ("-sequence",)

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Job], search_term: str
    ) -> tuple[QuerySet[Job], bool]:
        return queryset.filter(pk=search_term.strip()) if search_term else queryset, False

    def pages(self) -> list[URLPattern]:
        return admin.ModelAdmin.get_urls(self)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        from django_moul.admin import jobs

        return jobs.list_view(self, request)

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        from django_moul.admin import jobs

        return jobs.detail_view(self, request, object_id)

    def delete_view(
        self, request: HttpRequest, object_id: str, extra_context: Any = None
    ) -> HttpResponse:
        from django_moul.admin import jobs

        return jobs.delete_view(self, request, object_id)


class DeadLetterAdmin(ReadOnlyAdmin):
    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        from django_moul.admin import dead_letters

        return dead_letters.view(self, request)


class ScheduleAdmin(ReadOnlyAdmin):
    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.may(request, "manage_queues")

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        from django_moul.admin import schedules

        return schedules.view(self, request)
