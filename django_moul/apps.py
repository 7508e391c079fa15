"""Start-up: connecting to Django, and importing the modules that declare workers."""

from contextlib import suppress
from importlib import import_module
from pathlib import Path

from django.apps import AppConfig, apps
from django.conf import settings
from django.db.backends.signals import connection_created
from django.utils.module_loading import autodiscover_modules, import_string

from django_moul import conf
from django_moul.db import set_up
from django_moul.db.sqlite import aliases


class MoulConfig(AppConfig):
    name = "django_moul"
    verbose_name = "Background jobs"
    default_auto_field = "django.db.models.BigAutoField"

    def import_models(self) -> None:
        super().import_models()
        # Asking for one model loads them all, which an app that is ready before ours relies on.
        from django_moul.models import Job  # noqa: F401

        aliases.install()  # Not in `ready`: an app that is ready before ours may open a connection.

    def ready(self) -> None:
        from django_moul import checks
        from django_moul.models import dates

        dates.install()
        connection_created.connect(set_up)
        if conf.parse().celery_app:
            import_module("django_moul.celery").install()
        # A node must know the django.tasks backend before it meets a task. Django's own backends,
        # one of which is the default, would only load a framework that the site may never use.
        for params in getattr(settings, "TASKS", {}).values():
            with suppress(ImportError, KeyError):  # Django reports these when it is used.
                if not params["BACKEND"].startswith("django.tasks."):
                    import_string(params["BACKEND"])
        autodiscover_modules("workers")
        for app in apps.get_app_configs():
            for module in _our_task_modules(app):
                import_module(module)
        for module in conf.parse().imports:
            if not checks.is_missing(module):
                import_module(module)


def _our_task_modules(app: AppConfig) -> list[str]:
    """The modules that mention us, among the app's `tasks.py` and `tasks/` and `workers/` packages.

    The others may belong to another queue, and may not even import.
    """
    root = Path(app.path)
    files = [*root.glob("tasks.py"), *root.glob("tasks/**/*.py"), *root.glob("workers/**/*.py")]
    modules = []
    for file in sorted(files):
        parts = file.relative_to(root).with_suffix("").parts
        is_module = all(part.isidentifier() and not _is_test_or_script(part) for part in parts)
        if is_module and b"django_moul" in file.read_bytes():
            modules.append(".".join([app.name, *parts]).removesuffix(".__init__"))
    return modules


def _is_test_or_script(name: str) -> bool:
    return name in ("tests", "conftest", "__main__") or name.startswith("test_")
