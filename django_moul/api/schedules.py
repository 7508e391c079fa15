"""Listing, storing and deleting the stored schedules of one scope."""

from dataclasses import asdict
from datetime import UTC
from functools import partial
from math import ceil
from typing import Any

from rest_framework.exceptions import NotFound
from rest_framework.request import Request
from rest_framework.response import Response

from django_moul import validation
from django_moul.api import parsers, permissions
from django_moul.jobs.layers import check_scope, current_scope
from django_moul.models import Schedule
from django_moul.schedules import actions, stored

PER_PAGE = 100

_NOT_SHOWN = ("id", "declared", "status", "when")


def listing(request: Request) -> Response:
    checks = {"scope": check_scope, "name": stored.CHECKS["name"]}
    given = parsers.query(request, checks | {"page": parsers.count})
    rows = actions.stored_rows().filter(scope=_scope(request, given.get("scope")))
    if "name" in given:
        rows = rows.filter(name=given["name"])
    page = given.get("page", 1)
    total = rows.count()
    items = _rendered(request, list(rows[(page - 1) * PER_PAGE : page * PER_PAGE]))
    totals = {"totalItems": total, "totalPages": ceil(total / PER_PAGE)}
    return Response({"page": page, "perPage": PER_PAGE, **totals, "items": items})


def store(request: Request) -> Response:
    parsers.query(request, {})  # A scope that was ignored would mean another tenant's schedule.
    allow = partial(permissions.check_may_enqueue, request)
    worker, given = parsers.schedule(parsers.body(request) or "", allow)
    scope = _scope(request, given.pop("scope", None))
    row = stored.store(worker, given.pop("name", ""), scope, given)
    return Response(_rendered(request, [row])[0])


def delete(request: Request) -> Response:
    given = parsers.query(request, {"scope": check_scope, "name": stored.CHECKS["name"]})
    name = given.get("name", "")
    if not stored.remove(name, _scope(request, given.get("scope"))):
        raise NotFound(f"No stored schedule is named {name!r}.")
    return Response(status=204)


def _scope(request: Request, given: object) -> str:
    if given is None:
        return current_scope()
    permissions.check_may_choose_scope(request)
    return str(validation.clean({"scope": given}, {"scope": check_scope}, "key")["scope"])


def _rendered(request: Request, rows: list[Schedule]) -> list[dict[str, Any]]:
    items = []
    for entry in actions.entries(rows):
        shown = entry if permissions.has_key(request) else entry.masked()
        item = {name: value for name, value in asdict(shown).items() if name not in _NOT_SHOWN}
        item["enabled"] = entry.status == "enabled"
        for name in ("next_run", "last_run"):
            item[name] = item[name] and item[name].astimezone(UTC).isoformat()
        items.append(item)
    return items
