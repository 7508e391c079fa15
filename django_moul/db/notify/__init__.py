"""Telling nodes that there is work.

A notification is the name of a queue. It is only a hint, since nodes also poll, so sending one
never fails its caller. `fifo` reaches the nodes on this host, and `postgres` those on any host.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from django_moul.db.notify import fifo, postgres
from django_moul.db.notify.folders import folder

__all__ = ["ANYTHING", "RECHECK", "after_commit", "folder"]

ANYTHING = ""  # Sent in place of a queue's name, to have nodes poll now.
RECHECK = "!"  # Likewise, to have them act on a due recheck without polling first.
MAX_NAMES = 3  # For more queues than this, one poll costs less than a notification for each.
RECENT_HOOKS = 8  # How far back to look for a hook that already sends the same notification.


@dataclass(frozen=True)
class _Notification:
    connection: Any
    queue: str

    def __call__(self) -> None:
        fifo.notify(folder(self.connection), self.queue)
        if self.connection.vendor == "postgresql":
            postgres.notify(self.connection, self.queue)


def after_commit(connection: Any, queues: Collection[str]) -> None:
    """Tell the nodes about these queues, once the connection's transaction has committed."""
    for queue in queues if len(queues) <= MAX_NAMES else [ANYTHING]:
        notification = _Notification(connection, queue)
        if connection.in_atomic_block:
            recent = [hook for _, hook, _ in connection.run_on_commit[-RECENT_HOOKS:]]
            if notification not in recent:
                connection.on_commit(notification)
        elif connection.autocommit:
            notification()
