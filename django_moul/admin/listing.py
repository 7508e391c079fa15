"""The job list's filters and pages, which never count or sort the whole table."""

from collections.abc import Iterable
from typing import Any

from django.contrib import admin
from django.contrib.admin.views.main import ChangeList
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import escape
from django.utils.safestring import mark_safe

from django_moul.jobs import registry
from django_moul.models import Job, State, Total
from django_moul.store import browse, totals

COLUMNS = ("state", "queue", "worker", "attempt", "max_attempts", "inserted_at", "error")


class ColumnFilter(admin.SimpleListFilter):
    """Suggests the values that are cheap to know, and filters by any."""

    title: str

    def __init__(self, request: HttpRequest, *args: Any) -> None:
        self.parameter_name = self.title
        super().__init__(request, *args)

    def suggestions(self) -> Iterable[str]:
        return ()

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        given = request.GET.getlist(self.title)[-1:]
        values = dict.fromkeys([*self.suggestions(), *given])
        return [(value, mark_safe(escape(value).replace(".", ".<wbr>"))) for value in values]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Job]) -> QuerySet[Job]:
        return queryset if self.value() is None else queryset.filter(**{self.title: self.value()})


class StateFilter(ColumnFilter):
    title = "state"

    def suggestions(self) -> Iterable[str]:
        return State.values


class QueueFilter(ColumnFilter):
    title = "queue"

    def suggestions(self) -> Iterable[str]:
        return _seen("queue")


class WorkerFilter(ColumnFilter):
    title = "worker"

    def suggestions(self) -> Iterable[str]:
        return sorted({*_seen("worker"), *(worker.name for worker in registry.workers.values())})


class CauseFilter(ColumnFilter):
    title = "cause"


FILTERS = (StateFilter, QueueFilter, WorkerFilter, CauseFilter)
NAMES = [kind.title for kind in FILTERS]


def filters_of(request: HttpRequest) -> dict[str, str]:
    return {name: request.GET[name] for name in NAMES if name in request.GET}


def _seen(column: str) -> list[str]:
    """The values among the newest jobs, and those that have ever run."""
    newest = Job.objects.order_by("-sequence").values_list(column, flat=True)[: browse.MOST]
    ever = Total.objects.filter(minute=totals.ALL_TIME).values_list(column, flat=True)
    return sorted({*newest, *ever.order_by(column).distinct()[:200]})


class JobList(ChangeList):
    """Shows a bounded search's results. Actions still get every job that matches."""

    def get_results(self, request: HttpRequest) -> None:
        if self.query.strip():
            ids, self.is_all = list(self.queryset.values_list("id", flat=True)), True
        else:
            ids, self.is_all = browse.find(filters_of(request))
        self.paginator = Paginator(ids, self.list_per_page)
        page = self.paginator.get_page(self.page_num)
        jobs = self.root_queryset.only(*COLUMNS).in_bulk(page.object_list)
        self.result_list = [jobs[job_id] for job_id in page if job_id in jobs]
        self.result_count = self.full_result_count = len(ids)
        self.page_num, self.multi_page = page.number, page.has_other_pages()
        self.show_all = self.can_show_all = self.show_full_result_count = False
        self.show_admin_actions = bool(ids) or not self.is_all
        self.is_full = len(ids) == browse.MOST
