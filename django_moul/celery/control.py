"""Answering `app.control` and `inspect()` from the database, in the caller's own process.

Each host that has a live node answers as one Celery worker.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery import states
from celery.utils.functional import maybe_list
from django.core.exceptions import ImproperlyConfigured
from kombu.matcher import match

from django_moul.celery import app, messages, revoking, workers
from django_moul.core import nodes
from django_moul.db import database
from django_moul.models import Job, Node

Answer = Callable[[list[Node]], object]  # From the nodes of a host to its reply.


def obey(command: dict[str, Any]) -> list[dict[str, object]]:
    method = command["method"]
    if method not in _COMMANDS:
        known = ", ".join(_COMMANDS)
        raise ImproperlyConfigured(f"moul:// has no command {method!r}. It has {known}.")
    if "USR1" in str(command["arguments"].get("signal")).upper():
        raise ImproperlyConfigured("moul:// cannot send SIGUSR1 to a task. It can terminate one.")
    answer = _COMMANDS[method](**command["arguments"])
    if "reply_to" not in command:
        return []
    hosts = defaultdict(list)
    for node in nodes.live(database()).filter(trouble=None):
        hosts[f"celery@{node.host}"].append(node)
    return [{name: answer(some)} for name, some in hosts.items() if _is_asked(name, command)]


def _is_asked(name: str, command: dict[str, Any]) -> bool:
    if command["destination"]:
        return name in command["destination"]
    return not command["pattern"] or bool(match(name, command["pattern"], command["matcher"]))


def _ping() -> Answer:
    return lambda _: {"ok": "pong"}


def _registered(**ignored: object) -> Answer:
    def answer(some: list[Node]) -> list[str]:
        tasks = {workers.worker_name(name): name for name in app.get().tasks}
        names = {tasks.get(name, name) for node in some for name in node.workers}
        return sorted(name for name in names if not name.startswith("celery."))

    return answer


def _active(safe: bool | None = None) -> Answer:
    def describe(job: Job, node: Node) -> dict[str, Any]:
        info = messages.request(job.args).info(safe=bool(safe))
        assert job.attempted_at
        started = job.attempted_at.timestamp()
        return {
            **info,
            "hostname": f"celery@{node.host}",
            "worker_pid": node.pid,
            "time_start": started,
        }

    def answer(some: list[Node]) -> list[dict[str, Any]]:
        by_id = {node.id: node for node in some}
        running = list(_running().filter(attempted_by__in=by_id))
        for job in running:
            workers.find(job.worker)
        return [describe(job, by_id[str(job.attempted_by)]) for job in running]

    return answer


def _running() -> Any:
    return workers.jobs().filter(state="executing")


def _revoke(task_id: Any, terminate: bool = False, **ignored: object) -> Answer:
    task_ids = [str(each) for each in maybe_list(task_id)]
    backend = app.get().backend
    with database().transaction():
        revoking.note(task_ids, {})
        # The lock keeps a job from starting now, when a cancel would terminate it.
        own = workers.jobs().select_for_update().filter(pk__in=task_ids).order_by("pk")
        waiting = [job.id for job in own.only("state") if job.state != "executing"]
        Job.objects.filter(pk__in=waiting).cancel()
        running = {job.id: job.meta["task_id"] for job in _running().only("meta")}
        if terminate:
            Job.objects.filter(pk__in=[key for key in running if running[key] in task_ids]).cancel()
        for each in set(task_ids) - set(running.values()):
            with suppress(NotImplementedError):  # The app keeps no results.
                if backend.get_state(each) in (states.PENDING, states.RETRY):
                    backend.mark_as_revoked(each, "revoked")
    return lambda _: {"ok": f"tasks {', '.join(task_ids)} flagged as revoked"}


def _revoke_by_stamps(
    headers: dict[str, Any], terminate: bool = False, **ignored: object
) -> Answer:
    revoking.note([], headers)
    if not terminate:
        return lambda _: {"ok": f"headers {headers} flagged as revoked, but not terminated"}
    wanted = set(revoking.stamp_keys(headers))
    for job in _running():
        stamps = messages.unseal(job.args)["headers"].get("stamps") or {}
        if wanted.intersection(revoking.stamp_keys(stamps)):
            job.cancel()
    return lambda _: {"ok": f"headers {headers} revoked"}


_COMMANDS: dict[str, Callable[..., Answer]] = {
    "ping": _ping,
    "registered": _registered,
    "active": _active,
    "reserved": lambda **ignored: lambda _: [],  # A node holds a task back for 50 ms at most.
    "revoke": _revoke,
    "revoke_by_stamped_headers": _revoke_by_stamps,
}
