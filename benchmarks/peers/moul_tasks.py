"""django-moul as a backend of django.tasks."""

from benchmarks.peers.moul import COMMANDS, setup
from benchmarks.tasks import enqueue, prefill

__all__ = ["COMMANDS", "enqueue", "prefill", "setup"]
