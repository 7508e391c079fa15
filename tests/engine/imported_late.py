"""A worker that a node imports only when it meets a job for it."""

from django_moul import worker
from tests.engine.locks import try_the_locks

try_the_locks("import")


@worker
def late():
    pass
