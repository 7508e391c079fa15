"""Nodes' rows: their leases, their health, and the jobs that they hold."""

from collections.abc import Collection, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import QuerySet

from django_moul import conf, models
from django_moul.core import transitions
from django_moul.core.outcomes import COLUMNS, Claim
from django_moul.db import Database, notify
from django_moul.db.notify import fifo
from django_moul.fields import as_django_time

# The values of `Node.trouble`.
STARTING = "starting"
STALLED = "stalled"

KEEP_DEATHS = timedelta(days=7)
MAX_LISTED = 100  # Jobs that the record of a death names.

_EXECUTING = "moul_job @index(moul_executing) WHERE state = 'executing'"


class Lease(NamedTuple):
    ends: float  # In seconds since 1970, on the database's clock.
    length: float | None  # In seconds. It is unknown for a node that has no row.


NO_LEASE = Lease(0, None)


def register(db: Database, node: str, **fields: Any) -> None:
    """This may be repeated. It sends no model signal, since it runs on the heartbeat's thread."""
    row = models.Node(
        id=node,
        started_at=as_django_time(transitions.now()),
        lease=conf.settings().lease,
        lease_ends=_lease_end(db),
        trouble=STARTING,
        workers={},
        **fields,
    )
    with db.transaction():
        remove(db, node)
        models.Node.objects.bulk_create([row])


def introduce(node: str, pid: int, workers: Mapping[str, int]) -> None:
    """Say that a node has started, and which workers it can run, each with its signature."""
    models.Node.objects.filter(pk=node).update(pid=pid, workers=workers, trouble=None)


def renew(db: Database, names: list[str], troubles: dict[str, str | None]) -> set[str]:
    """Extend these nodes' leases. Returns those whose leases have been revoked."""
    with db.transaction():
        count = db.update(names, table="moul_node", lease_ends=_lease_end(db), trouble=troubles)
        if count == len(names):
            return set()
        return set(names) - set(db.column("SELECT id FROM moul_node WHERE id @in_list", names))


def _lease_end(db: Database) -> float:
    return db.clock() + conf.settings().lease


def live(db: Database) -> QuerySet["models.Node"]:
    """The nodes that hold a lease, unless this host knows them to be dead.

    Those with no `trouble` can also claim and record.
    """
    dead = fifo.dead_nodes(notify.folder(db.connection))
    return models.Node.objects.filter(lease_ends__gt=db.clock()).exclude(pk__in=dead)


def lost(db: Database) -> QuerySet["models.Node"]:
    """The nodes that are not live, and whose death no supervisor has yet recorded."""
    return models.Node.objects.exclude(pk__in=live(db).values("pk"))


def last_heard(node: "models.Node") -> datetime:
    """When its lease was last renewed."""
    return datetime.fromtimestamp(node.lease_ends - (node.lease or conf.settings().lease), UTC)


def leases(db: Database) -> dict[str, Lease]:
    """The lease of each node that has a row or holds a job."""
    with db.reading():
        owners = db.column(f"SELECT DISTINCT attempted_by FROM {_EXECUTING}")
    rows = models.Node.objects.values_list("id", "lease_ends", "lease")
    stored = {node: Lease(ends, length) for node, ends, length in rows}
    return dict.fromkeys(owners, NO_LEASE) | stored


def revoke(db: Database, node: str, lease: Lease) -> bool:
    """End a lease for good, unless it has been renewed. The node's next renewal then fails."""
    with db.transaction():
        ends = db.column("SELECT lease_ends FROM moul_node WHERE id = ? @for_update", node)
        if ends not in ([], [lease.ends]):
            return False
        _start_record_of_death(node, is_witnessed=False)
        remove(db, node)
    return True


def note_death(
    db: Database, node: str, reason: str, held: int, running: list[Claim], *, is_witnessed: bool
) -> bool:
    """False if it has been noted already. Only a node's own supervisor witnesses its death."""
    kept_since = as_django_time(transitions.now() - KEEP_DEATHS)
    models.DeadNode.objects.filter(died_at__lt=kept_since).delete()
    _start_record_of_death(node, is_witnessed)
    listed = [{"id": job.id, "worker": job.worker} for job in running[:MAX_LISTED]]
    unexplained = models.DeadNode.objects.filter(pk=node, reason="")
    return bool(unexplained.update(reason=reason, held=held, running=listed))


def _start_record_of_death(node: str, is_witnessed: bool) -> None:
    """Copy what only the node's row knows, before that is removed."""
    row = models.Node.objects.filter(pk=node).first()
    known = {"host": row.host, "pid": row.pid} if row else {"host": ""}
    died_at = as_django_time(last_heard(row) if row and not is_witnessed else transitions.now())
    death = models.DeadNode(id=node, died_at=died_at, reason="", held=0, running=[], **known)
    models.DeadNode.objects.bulk_create([death], ignore_conflicts=True)


def remove(db: Database, node: str) -> None:
    db.delete("moul_node", [node])


def claims(db: Database, node: str) -> list[Claim]:
    columns = f"claim, queue, {COLUMNS}"
    with db.reading():
        rows = db.many_rows(columns, f"{_EXECUTING} AND attempted_by = ?", node)
    return [Claim(*row) for row in rows]


def still_wanted(db: Database, held: Collection[Claim]) -> set[tuple[str, int]]:
    """The ids and tokens of those jobs that nobody has cancelled or taken away."""
    source = "@by_id(moul_job) WHERE id @in_list"
    rows = db.many_rows("id, claim, cancelled_at IS NULL", source, [job.id for job in held])
    return {(job_id, token) for job_id, token, is_wanted in rows if is_wanted}
