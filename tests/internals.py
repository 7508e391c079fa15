"""The private names that tests use, so that moving one changes only this file.

Each is imported on first use, since some tests check what a process has not loaded.
"""

from pkgutil import resolve_name

_PATHS = [
    "django_moul.compat",
    "django_moul.conf",
    "django_moul.notify",
    "django_moul.patches",
    "django_moul.timing",
    "django_moul.urls",
    "django_moul.backend.framework.InvalidTask",
    "django_moul.backend.framework.TaskResultDoesNotExist",
    "django_moul.backend.framework.base",
    "django_moul.backend.framework.signals",
    "django_moul.backend.framework.task_backends",
    "django_moul.engine.job_logging",
    "django_moul.engine.cycle.Cycle",
    "django_moul.engine.node.crowding",
    "django_moul.engine.node.poller",
    "django_moul.engine.node.crowding.Crowding",
    "django_moul.engine.node.poller.NOTIFIED_POLL_SECONDS",
    "django_moul.engine.node.prefetch.Prefetch",
    "django_moul.engine.supervisor.chores",
    "django_moul.engine.supervisor.chores.prune",
    "django_moul.engine.supervisor.process.ExitReport",
    "django_moul.engine.supervisor.rescuer.release_jobs_of",
    "django_moul.jobs.context",
    "django_moul.jobs.periodic",
    "django_moul.jobs.registry",
    "django_moul.jobs.schedule_actions",
    "django_moul.jobs.periodic.schedules",
    "django_moul.jobs.periodic.tick",
    "django_moul.management.commands.moul_worker.Command",
    "django_moul.management.commands.moul_worker.SUBCOMMANDS",
    "django_moul.masking.MASK",
    "django_moul.masking.Masker",
    "django_moul.masking.declare_task",
    "django_moul.masking.is_secret",
    "django_moul.notify.fifo",
    "django_moul.notify.folders",
    "django_moul.store.actions",
    "django_moul.store.browse",
    "django_moul.store.due",
    "django_moul.store.graph",
    "django_moul.store.logs",
    "django_moul.store.nodes",
    "django_moul.store.stats",
    "django_moul.store.steps",
    "django_moul.store.clock.bring_back_rechecks",
    "django_moul.store.databases.BATCH",
    "django_moul.store.databases.Database",
    "django_moul.store.databases.batches",
    "django_moul.store.databases.database",
    "django_moul.store.databases.dedicated",
    "django_moul.store.databases.sqlite.aliases",
    "django_moul.store.databases.sqlite.driver",
    "django_moul.store.databases.sqlite.checkpoint.LONG_LOG_BYTES",
    "django_moul.store.databases.sqlite.write_lock.Turns",
    "django_moul.store.databases.tokens.translate",
    "django_moul.store.failures.Failure",
    "django_moul.store.insert.Batch",
    "django_moul.store.outcomes.Claim",
    "django_moul.store.outcomes.Ending",
    "django_moul.store.outcomes.Outcome",
    "django_moul.store.outcomes.members",
    "django_moul.store.record.record_outcomes",
    "django_moul.store.stats.dead_letters",
    "django_moul.store.timeline.current_wait",
    "django_moul.store.timeline.timeline",
    "django_moul.store.totals.ALL_TIME",
    "django_moul.store.totals.Totals",
]
_BY_NAME = {path.rpartition(".")[2]: path for path in _PATHS}
_BY_NAME["pruning"] = "django_moul.store.prune"


def __getattr__(name):
    if name not in _BY_NAME:
        raise AttributeError(name)
    return resolve_name(_BY_NAME[name])
