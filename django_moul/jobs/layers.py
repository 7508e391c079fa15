"""The middleware in force: that which is built in, and then the project's."""

from collections.abc import Callable
from typing import Any

from django_moul import conf
from django_moul.contrib import sentry


def in_force() -> list[Callable[[Any], Any]]:
    """Outermost first. A project may initialise Sentry at any time, so this is never cached."""
    return sentry.built_in() + conf.settings().wrappers


def hooks(name: str) -> list[Callable[..., Any]]:
    """The functions of this name that middleware has, for what happens outside an attempt."""
    return [getattr(layer, name) for layer in in_force() if hasattr(layer, name)]
