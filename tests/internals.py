"""The private names that tests use, so that moving one changes only this file.

Each is imported on first use, since some tests check what a process has not loaded.
"""

from pkgutil import resolve_name

_PATHS = [
    "django_moul.compat",
    "django_moul.conf",
    "django_moul.db.notify",
    "django_moul.patches",
    "django_moul.timing",
    "django_moul.urls",
    "django_moul.validation",
    "django_moul.backend.framework.InvalidTask",
    "django_moul.backend.framework.TaskResultDoesNotExist",
    "django_moul.backend.framework.base",
    "django_moul.backend.framework.signals",
    "django_moul.backend.framework.task_backends",
    "django_moul.engine.attempt.attempt.Attempt",
    "django_moul.engine.attempt.attempt.Surroundings",
    "django_moul.engine.attempt.executor.execute",
    "django_moul.engine.attempt.job_logging",
    "django_moul.engine.cycle.Cycle",
    "django_moul.engine.features",
    "django_moul.engine.node.crowding",
    "django_moul.engine.node.poller",
    "django_moul.engine.node.crowding.Crowding",
    "django_moul.engine.node.poller.NOTIFIED_POLL_SECONDS",
    "django_moul.engine.node.prefetch.Prefetch",
    "django_moul.engine.supervisor.chores",
    "django_moul.engine.supervisor.chores.prune",
    "django_moul.engine.supervisor.process.ExitReport",
    "django_moul.engine.supervisor.rescuer.release_jobs_of",
    "django_moul.flows.running_job",
    "django_moul.schedules.periodic",
    "django_moul.jobs.registry",
    "django_moul.schedules.periodic.schedules",
    "django_moul.schedules.periodic.tick",
    "django_moul.management.commands.moul_worker.Command",
    "django_moul.management.commands.moul_worker.SUBCOMMANDS",
    "django_moul.masking.MASK",
    "django_moul.masking.Masker",
    "django_moul.masking.declare_task",
    "django_moul.masking.is_secret",
    "django_moul.db.notify.fifo",
    "django_moul.db.notify.folders",
    "django_moul.operate.actions",
    "django_moul.operate.browse",
    "django_moul.core.due",
    "django_moul.operate.graph",
    "django_moul.core.logs",
    "django_moul.core.nodes",
    "django_moul.operate.stats",
    "django_moul.flows.journal.Entry",
    "django_moul.flows.step_writer.store_together",
    "django_moul.core.due.bring_back_rechecks",
    "django_moul.db.CHUNK",
    "django_moul.db.Database",
    "django_moul.db.chunks",
    "django_moul.db.database",
    "django_moul.db.dedicated",
    "django_moul.db.sqlite.aliases",
    "django_moul.db.sqlite.driver",
    "django_moul.db.sqlite.checkpoint.LONG_LOG_BYTES",
    "django_moul.db.tokens.translate",
    "django_moul.core.failures.Failure",
    "django_moul.jobs.insert.Chunk",
    "django_moul.core.outcomes.Claim",
    "django_moul.core.outcomes.Ending",
    "django_moul.core.outcomes.Outcome",
    "django_moul.core.outcomes.members",
    "django_moul.core.record.record_outcomes",
    "django_moul.operate.stats.dead_letters",
    "django_moul.operate.timeline.current_wait",
    "django_moul.operate.timeline.timeline",
    "django_moul.core.totals.ALL_TIME",
    "django_moul.core.totals.Totals",
    "django_moul.core.totals.BOUNDS",
    "django_moul.core.totals.percentile",
]
_BY_NAME = {path.rpartition(".")[2]: path for path in _PATHS}
_BY_NAME["schedule_actions"] = "django_moul.schedules.actions"
_BY_NAME["watch_views"] = "django_moul.watch.views"
_BY_NAME["DECORATOR_OPTIONS"] = "django_moul.jobs.worker._DECLARATION"
_BY_NAME["pruning"] = "django_moul.operate.prune"


def __getattr__(name):
    if name not in _BY_NAME:
        raise AttributeError(name)
    return resolve_name(_BY_NAME[name])
