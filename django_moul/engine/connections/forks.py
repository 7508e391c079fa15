"""Keeping a handler's forked child off the node's connections.

A child starts with copies of every connection of every thread. Whatever it sent on one, even the
goodbye that a driver sends when it is collected, the server would take to come from the node.
"""

import gc
import os
from typing import Any, NoReturn

from django.db import NotSupportedError, connections

from django_moul import compat, patches

_inherited: list[Any] = []


def protect_connections() -> None:
    if hasattr(os, "register_at_fork"):  # Windows has no fork.
        os.register_at_fork(after_in_child=_disown_connections)


def _disown_connections() -> None:
    gc.freeze()  # The other threads are gone, and their connections must not be collected.
    for wrapper in connections.all(initialized_only=True):
        _inherited.append(wrapper.connection)
        compat.abandon_connection(wrapper)
    patches.refuse_sqlite_connections(_refuse_sqlite)


def _refuse_sqlite(*args: object) -> NoReturn:
    """SQLite's own record of its locks is copied too, so even a new connection is unsafe.

    It would wait for ever for threads that are gone, or write under locks that it does not hold.
    """
    raise NotSupportedError(
        "A process forked from a worker cannot use SQLite, since it inherits other threads' locks. "
        'Start it afresh: multiprocessing.get_context("spawn").Pool(initializer=django.setup).'
    )
