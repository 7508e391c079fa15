"""What a deploy adds: only a process that lists this module in IMPORTS knows the name."""

from django_moul import worker


@worker(name="NewName")
def renamed(value=None):
    pass
