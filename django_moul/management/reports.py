"""The subcommands that report on the whole system: status, health and schedules."""

import json
import socket
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from django_moul.core.nodes import live
from django_moul.db import chunks, database
from django_moul.management.terminal import (
    causes_table,
    counted,
    iso,
    span,
    table,
    write_json,
    write_table,
)
from django_moul.models import Job, Schedule
from django_moul.operate import masked, stats
from django_moul.schedules import actions
from django_moul.schedules.actions import Entry

MAX_EXAMPLES = 50  # Each takes a query. A smaller group's example is its cause.
MAX_DEAD_NODES = 5

_SCHEDULE_HEADER = ("NAME", "SCOPE", "WORKER", "WHEN", "NEXT RUN", "LAST RUN", "OUTCOME")


def status(command: BaseCommand, given: Namespace) -> None:
    now = stats.status()
    groups = stats.failing()
    failing = [_described(group, place < MAX_EXAMPLES) for place, group in enumerate(groups)]
    if given.json:
        command.stdout.write(json.dumps(asdict(now) | {"failing": failing}, indent=2))
        return
    parts = [
        _queues(now.queues, stats.cannot_run(groups)) if now.queues else "No queue has jobs.",
        _nodes(now.nodes) if now.nodes else "No node is running.",
    ]
    if now.dead_nodes:
        parts.append(_dead_nodes(now.dead_nodes))
    if failing:
        columns = ("jobs", "state", "queue", "worker", "example", "raised_in")
        rows = [[group[column] or "" for column in columns] for group in failing]
        header = ("FAILING", "STATE", "QUEUE", "WORKER", "ERROR", "RAISED IN")
        parts.append(causes_table(header, rows))
    command.stdout.write("\n\n".join(parts))


def health(command: BaseCommand, given: Namespace) -> None:
    nodes = live(database())
    where = ""
    if not given.any_host:
        nodes = nodes.filter(host=socket.gethostname())
        where = f" on {socket.gethostname()}"
    troubles = Counter(nodes.values_list("trouble", flat=True))
    working = troubles.pop(None, 0)
    others = ", ".join(f"{count} {trouble}" for trouble, count in troubles.items())
    if not working and not others:
        raise CommandError(f"No node is running{where}.")
    if not working:
        raise CommandError(f"No node{where} can claim and record jobs: {others}.")
    besides = f", and {others}" if others else ""
    command.stdout.write(f"Healthy: {counted(working, 'live node')}{where}{besides}.")


def _described(group: stats.Failures, with_example: bool) -> dict[str, Any]:
    alike = {
        name: getattr(group, name) for name in ("state", "queue", "worker", "cause", "raised_in")
    }
    ids = list(Job.objects.filter(**alike).values_list("id", flat=True)[:1]) if with_example else []
    errors = [summary.error for summary in masked.summaries(ids)]
    return alike | {"jobs": group.jobs, "example": errors[0] if errors else group.cause}


def _queues(queues: list[stats.QueueStatus], cannot_run: Counter[str]) -> str:
    rows = []
    for queue in queues:
        notes = ["paused"] if queue.paused else []
        notes += [f"{worker} is paused" for worker in queue.paused_workers]
        if not queue.served:
            notes.append("no node serves it")
        if cannot_run[queue.name]:
            notes.append(f"{counted(cannot_run[queue.name], 'job')} cannot run")
        counts = [getattr(queue, state) for state in stats.COUNTED_STATES]
        wait = span(queue.oldest_wait) if queue.oldest_wait else "-"
        rows.append((queue.name, *counts, wait, "; ".join(notes)))
    return table(("QUEUE", *map(str.upper, stats.COUNTED_STATES), "OLDEST WAIT", ""), rows)


def _nodes(nodes: list[stats.NodeStatus]) -> str:
    rows = [
        (
            f"{node.id} ({node.trouble})" if node.trouble else node.id,
            str(node.pid or "-"),
            ",".join(node.queues) or "all",
            node.concurrency,
            ", ".join(f"{count} {worker}" for worker, count in node.running.items()) or "-",
        )
        for node in nodes
    ]
    return table(("NODE", "PID", "QUEUES", "SLOTS", "JOBS HELD"), rows)


def _dead_nodes(nodes: list[stats.DeadNodeStatus]) -> str:
    rows = []
    for node in nodes[:MAX_DEAD_NODES]:
        age = datetime.now(UTC) - datetime.fromisoformat(node.died_at)
        workers = Counter(job["worker"] for job in node.running)
        running = ", ".join(f"{count} {worker}" for worker, count in workers.items())
        died = f"{span(age.total_seconds())} ago"
        rows.append((node.id, died, node.reason or "-", node.held, running or "-"))
    earlier = len(nodes) - len(rows)
    more = f"\n… and {earlier:,} more in the last day" if earlier else ""
    return table(("DEAD NODE", "DIED", "HOW", "JOBS HELD", "WAS RUNNING"), rows) + more


def list_schedules(command: BaseCommand, given: Namespace) -> None:
    search = given.search or ""
    rows = chain(actions.declared(search), _stored_schedules(search))
    entries = (entry.masked() for chunk in chunks(rows) for entry in actions.entries(chunk))
    if given.json:
        write_json(command, map(asdict, entries))
    elif not write_table(command, _SCHEDULE_HEADER, map(_schedule_row, entries)):
        command.stdout.write("No schedule matches." if search else "There are no schedules.")


def _stored_schedules(search: str) -> Iterator[Schedule]:
    """Read a chunk at a time. `iterator()` needs a server-side cursor, which PgBouncer loses."""
    for ids in chunks(actions.stored_ids(search)):
        yield from actions.stored_rows().filter(pk__in=ids)


def _schedule_row(entry: Entry) -> tuple[str, ...]:
    return (
        "(declared)" if entry.declared else entry.name,
        entry.scope or "-",
        entry.worker,
        entry.when,
        iso(entry.next_run) if entry.next_run else entry.status,
        iso(entry.last_run) if entry.last_run else "-",
        entry.error or entry.job_state or "-",
    )
