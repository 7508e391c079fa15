"""The MOUL setting."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache, cached_property
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver

from django_moul import options, validation
from django_moul.exceptions import InvalidJob
from django_moul.validation import signature

FOR_EVER = validation.LONGEST  # Seconds to keep a job that is never to be pruned.

_FOR_REQUESTS = "Middleware for requests goes in Django's own MIDDLEWARE"

_dotted_paths = validation.several(validation.text(r"\w+(\.\w+)*", "a list of dotted paths"))


def _secret(given: object) -> str:
    """Raises InvalidJob, whose message, unlike that of a ValueError, does not quote the value."""
    if not isinstance(given, str):
        raise InvalidJob(f"must be text, not {type(given).__name__}.")
    # A key read from a file often ends in a newline, which no HTTP header can carry.
    key = given.removeprefix("\N{BYTE ORDER MARK}").strip()
    if not key.isprintable():
        raise InvalidJob("holds a line break or control character, so no request could send it.")
    return key


def _lease(given: object) -> float:
    seconds = validation.duration(given)
    if seconds < 1:
        raise ValueError("must be a second or more")
    return seconds


def _workers(given: Any) -> dict[str, Mapping[str, Any]]:
    """Only the shape. `checks.py` checks the options, some of which this layer cannot import."""
    for pattern, chosen in validation.mapping(given).items():
        if not isinstance(pattern, str) or not isinstance(chosen, Mapping):
            raise ValueError("must map names or patterns to dicts of options")
    return dict(given)


_CHECKS: dict[str, validation.Check] = {
    "ADMIN_KEY": _secret,
    "API_WORKERS": validation.several(options.worker_name),
    "CELERY_APP": validation.text(r"\w+([.:]\w+)+", "a dotted path, such as proj.celery.app"),
    "CONCURRENCY": validation.integer(1, 10_000),
    "DATABASE": validation.satisfying(
        lambda alias: isinstance(alias, str) and alias in django_settings.DATABASES,
        "an alias in DATABASES",
    ),
    "DEFAULTS": lambda given: validation.clean(validation.mapping(given), options.WORKER, "option"),
    "EAGER": validation.flag,
    "IMPORTS": _dotted_paths,
    "KEEP_COMPLETED": validation.duration,
    "KEEP_DISCARDED": validation.duration,
    "KEEP_EVENTS": validation.positive_duration,
    "LEASE": _lease,
    "MAIL_BACKEND": validation.text(r"\w+(\.\w+)+", "a dotted path"),
    "MIDDLEWARE": _dotted_paths,
    "SENTRY_ARGUMENTS": validation.flag,
    "SHUTDOWN_GRACE": validation.duration,
    "WORKERS": _workers,
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """MOUL's keys in lower case, with their defaults. Durations are in seconds."""

    admin_key: str = field(default="", repr=False)
    api_workers: tuple[str, ...] = ()
    celery_app: str = ""
    concurrency: int = 10
    database: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    eager: bool = False
    imports: tuple[str, ...] = ()
    keep_completed: float = 7 * 24 * 3600
    keep_discarded: float = FOR_EVER
    keep_events: float | None = None  # None leaves it to `flows/retention.py`.
    lease: float = 30
    mail_backend: str = "django.core.mail.backends.smtp.EmailBackend"
    middleware: tuple[str, ...] = ()
    sentry_arguments: bool = False
    shutdown_grace: float = 25
    workers: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    problems: tuple[str, ...] = ()

    def options_for(self, worker: str) -> dict[str, Any]:
        """What WORKERS sets. A later pattern overrides an earlier, and an exact name them all."""
        found: dict[str, Any] = {}
        for pattern, chosen in self.workers.items():
            if fnmatchcase(worker, pattern):
                found |= chosen
        return {**found, **self.workers.get(worker, {})}

    @cached_property
    def script_prefix(self) -> str | None:
        """Every job needs this, and Django's own settings are slow to read."""
        return django_settings.FORCE_SCRIPT_NAME

    @cached_property
    def wrappers(self) -> list[Callable[[Any], Any]]:
        """The middleware, imported."""
        return [import_middleware(path) for path in self.middleware]


def import_middleware(path: str) -> Any:
    """A path may name a module, as those in `contrib` do. It then stands for its `middleware`."""
    try:
        found = resolve_name(path)
        layer = found.middleware if isinstance(found, ModuleType) else found
    except AttributeError:
        # resolve_name hides why a module could not be imported, such as a missing library.
        import_module(path)
        raise ImportError(f"The module {path} defines no `middleware`.") from None
    if fault := _fault_of(layer):
        raise ImportError(f"{path} {fault}.")
    return layer


def _fault_of(layer: Any) -> str | None:
    """Why every job would fail in this middleware, if that shows without calling it."""
    if not validation.takes_one_argument(layer):
        return "must take the running job, and return a context manager"
    if validation.is_generator(layer):
        return "needs @contextmanager or @asynccontextmanager"
    if isinstance(layer, type) and {"__enter__", "__aenter__"}.isdisjoint(dir(layer)):
        return f"is no context manager. {_FOR_REQUESTS}"
    if inspect.isfunction(layer) and "get_response" in signature(layer).parameters:
        return f"takes get_response, and not a job. {_FOR_REQUESTS}"
    return None


@cache
def parse() -> Settings:
    """The valid keys, and what is wrong with the others.

    This never raises, so that Django can start and its system checks can list every problem.
    """
    given = getattr(django_settings, "MOUL", {})
    if not isinstance(given, Mapping):
        return Settings(problems=("MOUL must be a dict.",))
    valid: dict[str, Any] = {}
    problems = []
    for key, value in given.items():
        try:
            valid |= validation.clean({key: value}, _CHECKS, "key")
        except InvalidJob as error:
            problems.append(f"MOUL[{key!r}]: {error}")
    for key in ("KEEP_COMPLETED", "KEEP_EVENTS"):
        if key in given and given[key] is None:
            valid[key] = FOR_EVER  # For every other key, None means the default.
    if "CELERY_APP" in valid:
        valid.setdefault("CONCURRENCY", 1)  # Celery's tasks expect a process each.
    fields = {key.lower(): value for key, value in valid.items()}
    return Settings(**fields, problems=tuple(problems))


@cache
def settings() -> Settings:
    """The settings, which must all be valid."""
    if parse().problems:
        raise ImproperlyConfigured(" ".join(parse().problems))
    return parse()


@receiver(setting_changed)
def _forget(setting: str, **kwargs: object) -> None:
    if setting in ("MOUL", "FORCE_SCRIPT_NAME"):
        parse.cache_clear()
        settings.cache_clear()
