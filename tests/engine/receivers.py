"""For a process's IMPORTS: notes every signal, and then raises."""

from functools import partial

from django_moul import signals
from tests.events import record


def receive(name, job=None, **kwargs):
    record(name, about=job and job.id, state=getattr(job, "state", None))
    raise RuntimeError(f"a receiver of {name} is broken")


for name in vars(signals).copy():
    if name.startswith(("job_", "node_")):
        receiver = partial(receive, name)
        receiver.__qualname__ = name
        getattr(signals, name).connect(receiver, weak=False)
