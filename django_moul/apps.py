from contextlib import suppress
from importlib import import_module
from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.db.backends.signals import connection_created
from django.utils.module_loading import autodiscover_modules, import_string

from django_moul import conf


class MoulConfig(AppConfig):
    name = "django_moul"
    verbose_name = "Background jobs"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        import_module("django_moul.checks")
        connection_created.connect(_set_up_connection)
        # A node must know the django.tasks backend before it meets a task.
        for params in getattr(settings, "TASKS", {}).values():
            with suppress(ImportError, KeyError):  # Django reports these when it is used.
                import_string(params["BACKEND"])
        autodiscover_modules("workers")
        for module in conf.parse().imports:
            import_module(module)


def _set_up_connection(connection: Any, **kwargs: object) -> None:
    from django_moul.store.databases import set_up

    set_up(connection)
