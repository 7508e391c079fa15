"""System checks."""

import sqlite3
from collections.abc import Iterator
from fnmatch import fnmatchcase
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from django.apps import apps
from django.conf import settings as django_settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError, connections
from django.utils.module_loading import import_string

from django_moul import conf, validation
from django_moul.db import VENDORS, database
from django_moul.db.sqlite.checkpoint import has_wal_reset_bug
from django_moul.exceptions import InvalidJob
from django_moul.jobs import registry
from django_moul.jobs.worker import CONFIGURABLE
from django_moul.models import alias

_STALE = "Workers write to them in ways that a cache does not see, so it would give old answers."


@checks.register("moul")
def check_settings(**kwargs: Any) -> list[checks.CheckMessage]:
    return list(_problems())


def is_missing(module: str) -> bool:
    try:
        return not find_spec(module)
    except ModuleNotFoundError:
        return True


def _problems() -> Iterator[checks.CheckMessage]:
    settings = conf.parse()
    for problem in settings.problems:
        yield checks.Error(problem, id="django_moul.E001")
    for module in filter(is_missing, settings.imports):
        yield checks.Error(
            f"MOUL['IMPORTS']: no module is named {module!r}.", id="django_moul.E002"
        )
    for path in settings.middleware:
        try:
            conf.import_middleware(path)
        except ImportError as error:
            yield checks.Error(f"MOUL['MIDDLEWARE']: {error}", id="django_moul.E002")
    for name in settings.api_workers:
        if name not in registry.workers:
            nearest = validation.hint(name, registry.workers)
            yield checks.Error(
                f"MOUL['API_WORKERS']: unknown worker {name!r}.{nearest}",
                hint="Declare it in an app's workers.py, or in a module listed in MOUL['IMPORTS'].",
                id="django_moul.E003",
            )
    yield from _workers_problems(settings)
    yield from _mail_problems(settings)
    yield from _cachalot_problems()
    connection = connections[alias()]
    if connection.vendor not in VENDORS:
        message = f"Jobs need SQLite, PostgreSQL or MySQL, not {connection.display_name}."
        yield checks.Error(message, id="django_moul.E004")
    if any(kind.__module__.startswith("mysql.connector") for kind in type(connection).__mro__):
        yield checks.Error(
            "Jobs do not work through MySQL Connector/Python.",
            hint="Use the ENGINE 'django.db.backends.mysql', with mysqlclient or PyMySQL.",
            id="django_moul.E005",
        )


def _mail_problems(settings: conf.Settings) -> Iterator[checks.CheckMessage]:
    paths = {"MOUL['MAIL_BACKEND']": settings.mail_backend}
    for name, mailer in getattr(django_settings, "MAILERS", {}).items():
        options = mailer.get("OPTIONS", {})
        if mailer.get("BACKEND", "").startswith("django_moul.") and "backend" in options:
            paths[f"MAILERS[{name!r}]['OPTIONS']['backend']"] = options["backend"]
    for where, path in paths.items():
        try:
            found = import_string(path)
        except ImportError as error:
            yield checks.Error(f"{where}: {error}", id="django_moul.E002")
            continue
        if not isinstance(found, type) or getattr(found, "enqueues_mail", False):
            message = f"{where}: {path} is not the class of a backend that sends mail."
            yield checks.Error(message, id="django_moul.E002")


def _workers_problems(settings: conf.Settings) -> Iterator[checks.CheckMessage]:
    """A pattern may match nothing, since a task is declared only when its module is imported."""
    for pattern, given in settings.workers.items():
        where = f"MOUL['WORKERS'][{pattern!r}]"
        if not set(pattern) & set("*?[") and not registry.find(pattern):
            nearest = validation.hint(pattern, registry.workers)
            yield checks.Error(f"{where}: unknown worker.{nearest}", id="django_moul.E003")
        try:
            cleaned = validation.clean(given, CONFIGURABLE, "option")
            for worker in registry.workers.values():
                if fnmatchcase(worker.name, pattern):
                    worker.check_options(cleaned)
        except InvalidJob as error:
            yield checks.Error(f"{where}: {error}", id="django_moul.E001")


def _cachalot_problems() -> Iterator[checks.CheckMessage]:
    """It caches every table by default, so it is refused without waiting for a connection."""
    if not apps.is_installed("cachalot"):
        return
    settings = import_module("cachalot.settings").cachalot_settings
    is_cachable = import_module("cachalot.utils").is_cachable
    is_active = settings.CACHALOT_ENABLED and alias() in settings.CACHALOT_DATABASES
    if is_active and any(is_cachable(model._meta.db_table) for model in _our_models()):
        yield checks.Error(
            f"django-cachalot caches the tables of django_moul. {_STALE}",
            hint="Add the setting CACHALOT_UNCACHABLE_APPS = ['django_moul'].",
            id="django_moul.E010",
        )


@checks.register("moul_tables", checks.Tags.database)
def check_query_caches(databases: Any = None, **kwargs: Any) -> list[checks.CheckMessage]:
    """Whatever the cache, a query that it has just seen does not reach the database again."""
    if alias() not in (databases or ()):
        return []
    try:
        tables = connections[alias()].introspection.table_names()
    except DatabaseError:  # Whatever needs the database next will report this.
        return []
    existing = [model for model in _our_models() if model._meta.db_table in tables]
    cached = sorted({model._meta.db_table for model in existing if _is_cached(model)})
    if not cached:
        return []
    message = f"A cache answers queries on {', '.join(cached)}. {_STALE}"
    hint = "Leave the app out of the cache. For django-cacheops: CACHEOPS['django_moul.*'] = None."
    return [checks.Error(message, hint=hint, id="django_moul.E010")]


def _is_cached(model: Any) -> bool:
    sent = []

    def note(execute: Any, sql: str, *arguments: Any) -> Any:
        sent.append(sql)
        return execute(sql, *arguments)

    no_keys = model._base_manager.filter(pk=0).values_list("pk")
    list(no_keys.all())
    with connections[alias()].execute_wrapper(note):
        list(no_keys.all())
    return not any(model._meta.db_table in sql for sql in sent)


def _our_models() -> Iterator[Any]:
    return apps.get_app_config("django_moul").get_models()


@checks.register("moul", checks.Tags.database)
def check_server(databases: Any = None, **kwargs: Any) -> list[checks.CheckMessage]:
    """This needs a connection, so Django runs it only for `migrate` and `check --database`."""
    if alias() in (databases or ()) and connections[alias()].vendor == "mysql":
        try:
            database().check_server()
        except ImproperlyConfigured as error:
            return [checks.Error(str(error), id="django_moul.E004")]
    return []


@checks.register("moul", deploy=True)
def check_deployment(**kwargs: Any) -> list[checks.CheckMessage]:
    found: list[checks.CheckMessage] = []
    if connections[alias()].vendor == "sqlite" and has_wal_reset_bug():
        message = (
            f"SQLite {sqlite3.sqlite_version} has the WAL-reset bug, a rare cause of corruption."
        )
        hint = "Workers checkpoint in a way that avoids it while they run. 3.51.3 fixes it."
        found.append(checks.Warning(message, hint=hint, id="django_moul.W002"))
    if conf.parse().eager:
        message = "MOUL['EAGER'] is on, so jobs run inside the code that enqueues them."
        found.append(checks.Warning(message, id="django_moul.W003"))
    return found
