from contextlib import suppress
from importlib import import_module
from pathlib import Path

from django.apps import AppConfig, apps
from django.conf import settings
from django.db.backends.signals import connection_created
from django.utils.module_loading import autodiscover_modules, import_string

from django_moul import conf
from django_moul.store.databases import set_up


class MoulConfig(AppConfig):
    name = "django_moul"
    verbose_name = "Background jobs"
    default_auto_field = "django.db.models.BigAutoField"

    def import_models(self) -> None:
        super().import_models()
        import_module("django_moul.models.internal")

    def ready(self) -> None:
        from django_moul import checks

        connection_created.connect(set_up)
        # A node must know the django.tasks backend before it meets a task.
        for params in getattr(settings, "TASKS", {}).values():
            with suppress(ImportError, KeyError):  # Django reports these when it is used.
                import_string(params["BACKEND"])
        autodiscover_modules("workers")
        for app in apps.get_app_configs():
            # Another queue's tasks.py is none of our business, and may not even import.
            tasks = Path(app.path, "tasks.py")
            if tasks.is_file() and b"django_moul" in tasks.read_bytes():
                import_module(f"{app.name}.tasks")
        for module in conf.parse().imports:
            if not checks.is_missing(module):
                import_module(module)
