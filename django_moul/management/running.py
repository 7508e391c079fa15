"""`moul_worker` with no subcommand: run jobs."""

import logging
import os
import sys
from argparse import Namespace
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext

from django.conf import settings
from django.core.management.base import BaseCommand, CommandError

from django_moul import conf, validation
from django_moul.db import database
from django_moul.engine.node.node import run_node
from django_moul.engine.shared import ENVIRONMENT_KEY, NodeConfig
from django_moul.engine.supervisor.supervisor import supervise
from django_moul.jobs import registry
from django_moul.management import console
from django_moul.management.launching import WATCHED, Reloader, choose_launch
from django_moul.management.terminal import counted
from django_moul.operate import stats


def run(command: BaseCommand, given: Namespace) -> None:
    if given.reload and given.burst:
        raise CommandError("--reload keeps running and --burst exits; choose one.")
    _refuse_green_threads()
    with _as_celery_worker(given), console.logging_to(command.stderr._out, _level(given.verbosity)):
        if is_node():
            run_node()
        elif given.reload and not os.environ.pop(WATCHED, None):
            Reloader().run()
        else:
            _supervise(command, given)


def _as_celery_worker(given: Namespace) -> AbstractContextManager[None]:
    is_reloader = given.reload and WATCHED not in os.environ and not is_node()
    if not conf.settings().celery_app or is_reloader:
        return nullcontext()
    from django_moul.celery import process

    return process.as_node(given.verbosity) if is_node() else process.as_supervisor(given)


def is_node() -> bool:
    """Whether a supervisor has started this process."""
    return ENVIRONMENT_KEY in os.environ


def _point_out_misspelt_queues(command: BaseCommand, names: Collection[str]) -> None:
    """This is no error, since a queue exists only once a job names it."""
    if not names:
        return
    declared = {worker.option("queue") for worker in registry.workers.values()}
    known = {"default", *filter(None, declared), *stats.known_queues()}
    for name in names:
        hint = "" if name in known else validation.hint(name, known)
        if hint:
            command.stderr.write(f"No worker or job uses the queue {name!r}.{hint}")


def _supervise(command: BaseCommand, given: Namespace) -> None:
    config = NodeConfig(
        queues=given.queues or {},
        concurrency=given.concurrency or conf.settings().concurrency,
        burst=bool(given.burst),
        max_jobs=given.max_jobs,
        max_memory_mb=given.max_memory,
    )
    _point_out_misspelt_queues(command, config.queues)
    processes = _usable_cores() if given.processes == "auto" else given.processes or 1
    modules = {worker.function.__module__ for worker in registry.workers.values()}
    launch = choose_launch(given.verbosity, modules)
    if given.verbosity:
        command.stdout.write(_banner(config, processes))
        command.stdout.flush()
    supervise(config, processes, launch)


def _usable_cores() -> int:
    """Unlike `os.process_cpu_count`, loky allows for a container's CPU quota."""
    # Importing loky changes `multiprocessing`, so it stays out of the processes that run jobs.
    import loky

    return int(loky.cpu_count())


def _refuse_green_threads() -> None:
    """The worker needs real threads: with patched ones, one blocked call would stop them all."""
    gevent = sys.modules.get("gevent.monkey")
    eventlet = sys.modules.get("eventlet.patcher")
    if (gevent and gevent.is_anything_patched()) or (eventlet and eventlet.already_patched):
        raise CommandError(
            "moul_worker cannot run after monkey patching by gevent or eventlet. "
            "Patch only in the web server, such as in wsgi.py."
        )


def _level(verbosity: int) -> int:
    if not verbosity:
        return logging.WARNING
    return logging.DEBUG if verbosity > 1 or settings.DEBUG else logging.INFO


def _banner(config: NodeConfig, processes: int) -> str:
    queues = ", ".join(f"{name}:{cap}" if cap else name for name, cap in config.queues.items())
    connection = database().connection
    return (
        f"Moul is serving {queues or 'every queue'} from the database {connection.alias!r} "
        f"({connection.display_name}).\n"
        f"{counted(processes, 'node')} of {counted(config.concurrency, 'slot')}, "
        f"{counted(len(set(registry.workers.values())), 'worker')} declared. "
        + ("It exits when nothing is due." if config.burst else "Ctrl-C stops it gracefully.")
    )
