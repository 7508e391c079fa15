"""The job list: what its address asks for, and the page of jobs that answers."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

from django.core.exceptions import BadRequest
from django.http import QueryDict

from django_moul import validation
from django_moul.admin import display, flows
from django_moul.core import nodes, totals
from django_moul.db import database
from django_moul.jobs import registry
from django_moul.models import Job, Total
from django_moul.operate import browse, filters, graph, masked, search
from django_moul.operate.browse import Position
from django_moul.operate.filters import Filters

PER_PAGE = 50
COUNT_TO = 1000  # Past so many matches, the page says only that there are more.
MAX_SUGGESTIONS = 200

_IN_THE_FORM = ("state", "queue", "worker", "tag", "since", "until")
_IN_LINKS = ("cause", "raised_in", "parent", "node", "failed_since", "completed_since")
_FILTERS = (*_IN_THE_FORM, *_IN_LINKS)
# The admin adds these to its links by itself.
_IGNORED = ("_changelist_filters", "_popup", "_to_field", "e", "p")


def given(parameters: QueryDict) -> dict[str, str]:
    """The search and the filters. Any other parameter is refused, lest it seem to narrow them."""
    unknown = parameters.keys() - {"q", "before", *_FILTERS, *_IGNORED}
    if unknown:
        raise BadRequest(f"The job list has no filter {min(unknown)!r:.100}.")
    values = {name: parameters.get(name, "") for name in ("q", *_FILTERS)}
    # A cause is never typed, and its spaces are part of it.
    values = {name: text if name == "cause" else text.strip() for name, text in values.items()}
    return {name: text for name, text in values.items() if text}


def chosen(given: dict[str, str]) -> list[dict[str, Any]]:
    """The filters in force, each with the address that takes it away."""
    return [
        {
            "name": name,
            "label": display.label(name),
            "value": given[name],
            "has_field": name in _IN_THE_FORM,
            "without": urlencode({other: text for other, text in given.items() if other != name}),
        }
        for name in _FILTERS
        if name in given
    ]


def meant(given: dict[str, str], workers: list[str]) -> dict[str, str] | None:
    """What to offer when a search has found nothing: the corrected text, and its address."""
    corrections = {
        "q": search.probably_meant(given.get("q", ""), workers),
        "worker": search.nearest_worker(given["worker"], workers) if "worker" in given else None,
    }
    changed = {name: text for name, text in corrections.items() if text and text != given[name]}
    if not changed:
        return None
    return {"text": " ".join(changed.values()), "query": urlencode(given | changed)}


@dataclass(frozen=True)
class Query:
    filters: Filters
    search: search.Search

    @classmethod
    def parse(cls, given: dict[str, str]) -> "Query":
        """Raises InvalidJob, with a message for the user."""
        typed = {name: given[name] for name in _FILTERS if name in given}
        return cls(filters.parse(typed), search.parse(given.get("q", "")))

    def all_ids(self) -> list[str]:
        return search.matching_ids(self.filters.jobs(), self.search)


class JobList:
    """One page of a query's matches."""

    def __init__(self, given: dict[str, str], before: str | None) -> None:
        query = Query.parse(given)
        checked = validation.clean({"before": before}, {"before": Position.parse}, "parameter")
        self.is_first = not checked
        found = browse.find(
            query.filters, query.search, checked.get("before"), wanted=PER_PAGE, count_to=COUNT_TO
        )
        shown = masked.summaries([match.id for match in found.matches[:PER_PAGE]])
        self.result_list = [summary.job for summary in shown]
        lost = set(nodes.lost(database()).values_list("id", flat=True))
        dead_children = graph.count_dead_children([job.id for job in self.result_list])
        self.rows = [_row(each, lost, dead_children[each.job.id]) for each in shown]
        self.count = len(found.matches)
        self.is_counted = found.stopped_at is None
        rest = found.rest_after(PER_PAGE)
        self.newest_query = urlencode(given)
        self.older_query = rest and urlencode(given | {"before": str(rest)})
        # A custom id is sought as a word too, so its job may be many pages or searches away.
        self.unlisted_ids = []
        if rest and self.is_first and not query.search.is_by_id:
            named = query.filters.jobs().filter(pk__in=query.search.ids)
            older = browse.older_than(query.search.narrow(named), rest)
            self.unlisted_ids = query.search.keep_matches(list(older.values_list("id", flat=True)))
        # The page is short only because time ran out.
        self.searched_to = None
        if rest and self.count < PER_PAGE:
            self.searched_to = display.exact(datetime.fromtimestamp(rest.sequence / 1e9, UTC))

    @property
    def has_unlisted_matches(self) -> bool:
        return bool(self.older_query) or not self.is_first


def suggestions() -> dict[str, list[str]]:
    """Names to offer in the filters: those that are cheap to know. Any other can be typed."""
    newest = Job.objects.order_by("-sequence")[:MAX_SUGGESTIONS]
    ever = Total.objects.filter(minute=totals.ALL_TIME)
    found = {"queue": set[str](), "worker": {worker.name for worker in registry.workers.values()}}
    for column, names in found.items():
        names.update(newest.values_list(column, flat=True))
        names.update(ever.values_list(column, flat=True).distinct()[:MAX_SUGGESTIONS])
    found["tag"] = {tag for tags in newest.values_list("tags", flat=True) for tag in tags}
    return {column: sorted(names)[:MAX_SUGGESTIONS] for column, names in found.items()}


def _row(summary: masked.Summary, lost_nodes: set[str], dead_children: int) -> dict[str, Any]:
    job = summary.job
    return {
        "job": job,
        "name": display.short_name(job.worker),
        "queue": display.name(job.queue),
        "is_node_lost": job.state == "executing" and job.attempted_by in lost_nodes,
        "dead_children": dead_children,
        "args": None if summary.args is None else display.summary(summary.args),
        "error": summary.error,
        # The error stays on a job that has since completed, or been retried by hand.
        "is_error_past": job.state in ("completed", "executing") or not job.cause,
        "wait": summary.wait and flows.waiting(summary.wait),
        "badge": display.badge(job),
        "enqueued": display.relative(job.inserted_at),
    }
