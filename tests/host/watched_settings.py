"""The tests' settings, which also note how Django and `logging` look before we are imported."""

import sys
from importlib import import_module

from tests.settings import *  # noqa: F403

LIBRARIES = ("django", "logging", "asgiref", "asyncio", "rest_framework")

assert "django_moul" not in sys.modules
for _name in ("core.cache", "core.handlers.wsgi", "core.handlers.asgi", "db.backends.sqlite3.base"):
    import_module(f"django.{_name}")


def _namespaces():
    """The libraries' modules and classes, and the objects through which Django makes backends."""
    yield "caches", vars(sys.modules["django.core.cache"].caches)
    yield "connections", vars(sys.modules["django.db"].connections)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in LIBRARIES:
            yield name, vars(module)
            for value in list(vars(module).values()):
                if issubclass(type(value), type) and value.__module__ == name:
                    yield f"{name}.{value.__name__}", vars(value)


def _methods():
    return {
        owner: {name: value for name, value in list(namespace.items()) if _is_method(value)}
        for owner, namespace in _namespaces()
    }


def _is_method(value):
    return not issubclass(type(value), type) and (
        callable(value) or hasattr(type(value), "__get__")
    )


def _is_ours(method):
    return "django_moul" in getattr(getattr(method, "__code__", None), "co_filename", "")


_before = _methods()


def patched():
    """What has changed since then. In what was imported later, that is whatever has our code."""
    return sorted(
        f"{owner}.{name}"
        for owner, methods in _methods().items()
        for name, method in methods.items()
        if (_before[owner].get(name) is not method if owner in _before else _is_ours(method))
    )
