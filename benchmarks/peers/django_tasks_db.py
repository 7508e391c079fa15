"""django-tasks-db."""

from benchmarks.handlers import trial
from benchmarks.tasks import enqueue, prefill

__all__ = ["COMMANDS", "enqueue", "prefill"]

flags = ["--interval=0.01", "--verbosity=0"] if trial.tuned else []
COMMANDS = [["django", "db_worker", "--no-startup-delay", *flags]]
