"""Declaring a worker, and enqueueing for it."""

import copy
import logging
import random
from collections.abc import Callable, Iterable, Mapping
from contextvars import copy_context
from functools import cached_property, partial, update_wrapper
from typing import Any, Generic, ParamSpec, Protocol, Self, TypeVar, Unpack, overload

from asgiref.sync import iscoroutinefunction, markcoroutinefunction, sync_to_async
from msgspec.structs import replace

from django_moul import conf, masking, models, options, serialization, validation
from django_moul.core.transitions import ON_DISCARD_META_KEY
from django_moul.exceptions import InvalidJob
from django_moul.jobs import keys, layers, registry
from django_moul.jobs.arguments import Arguments, arguments_of
from django_moul.jobs.batching import Batching, BatchOptions, Handler
from django_moul.jobs.enqueue import enqueue_one
from django_moul.jobs.insert import Prepared, Template
from django_moul.jobs.keys import Debounce
from django_moul.options import JobOptions, WorkerOptions
from django_moul.rules import fairness
from django_moul.rules.limits import Limit
from django_moul.schedules import stored
from django_moul.schedules.stored import ScheduleOptions

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")
H = TypeVar("H", bound=Handler)

logger = logging.getLogger("django_moul")

# The options that both the decorator and MOUL["WORKERS"] may set.
CONFIGURABLE = options.WORKER | {
    "unique": validation.satisfying(
        lambda unique: isinstance(unique, bool | Debounce), "True, False or a Debounce"
    ),
    "atomic": validation.flag,
    "on_discard": options.worker_name,
    "secret": validation.several(validation.text(r"\w+", "a list of parameters' names")),
    "limit": validation.satisfying(lambda limit: isinstance(limit, Limit), "a Limit"),
}
_DECLARATION = CONFIGURABLE | {
    "name": options.worker_name,
    "aliases": validation.several(options.worker_name),
}


class Declaration(WorkerOptions, total=False):
    name: str | None
    aliases: Iterable[str] | None
    unique: bool | Debounce | None
    limit: Limit | None
    atomic: bool | None
    on_discard: str | None
    secret: Iterable[str] | None


class Worker(Generic[P, R]):
    """A named handler. Calling it is a plain call; `enqueue` has a node make the call.

    An option comes from the first of these that sets it: `using()`, MOUL["WORKERS"], the
    decorator, MOUL["DEFAULTS"].
    """

    def __init__(self, function: Callable[P, R], **declared: Unpack[Declaration]) -> None:
        update_wrapper(self, function, updated=())
        given = validation.clean(declared, _DECLARATION, "option")
        self.function = function
        self.target: Callable[..., Any] = function  # What the project wrote, if we wrap that.
        self.path = registry.path_of(function)
        self.origin = registry.Origin.here()
        self.name: str = given.pop("name", self.path)
        self.names = (self.name, *given.pop("aliases", ()))
        self.is_async: bool = iscoroutinefunction(function)
        self.options = given  # From the decorator and `using()`.
        self.chosen: dict[str, Any] = {}  # From `using()` alone.
        # Each cache notes the settings that it was made from, since tests override them.
        self._effective: tuple[conf.Settings, dict[str, Any]] | None = None
        self._template: tuple[conf.Settings, Template] | None = None
        self.batching: Batching | None = None
        self._check_function()
        self.check_options(given)
        if self.is_async:
            markcoroutinefunction(self)

    def _check_function(self) -> None:
        validation.clean({"name": self.name}, _DECLARATION, "option")
        registry.refuse_method(self.function)
        if validation.is_generator(self.function):
            raise InvalidJob(f"{self.name} is a generator, so calling it would run nothing.")

    def check_options(self, given: Mapping[str, Any]) -> None:
        """Refuse options that are valid in themselves, but do not suit this function."""
        if given.get("atomic") and self.is_async:
            raise InvalidJob(f"{self.name} is async, and atomic needs a sync handler.", "atomic")
        for name, key in _key_formats(given).items():
            keys.check_format(key, self.function, self.name, name)
        fair = given.get("fair", self.options.get("fair"))
        for name in given.get("secret", self.options.get("secret", ())):
            self.check_secret(name, fair)

    def check_secret(self, name: str, fair: str | None) -> None:
        keys.check_secret(name, fair, self.function, self.name)

    def __set_name__(self, owner: type, name: str) -> None:
        registry.refuse_method(self.function, owner)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Worker {self.name}>"

    # Options

    def using(self, **given: Unpack[JobOptions]) -> Self:
        """This worker with other options, for the jobs enqueued through what is returned."""
        cleaned = validation.clean(given, options.JOB, "option")
        if "delay" in cleaned and "scheduled_at" in cleaned:
            raise InvalidJob("Give delay or scheduled_at, not both.", "delay")
        for name in ("after", "id"):
            if name in cleaned and self.unique:
                raise InvalidJob(f"{self.name} is unique, so it takes no {name}.", name)
        for name in ("delay", "scheduled_at"):
            if name in cleaned and isinstance(self.unique, Debounce):
                raise InvalidJob(f"{self.name} is debounced, so it takes no {name}.", name)
        _ = self.arguments  # Built now, so that the copies share it.
        variant = copy.copy(self)
        variant.options = self.options | cleaned
        variant.chosen = self.chosen | cleaned
        variant._effective = variant._template = None
        if "delay" in cleaned:  # It replaces an earlier `scheduled_at`, which would otherwise win.
            variant.options.pop("scheduled_at", None)
            variant.chosen.pop("scheduled_at", None)
        return variant

    def effective_options(self) -> dict[str, Any]:
        """Every option that is set for this worker, from whichever place takes precedence."""
        settings = conf.parse()
        if self._effective and self._effective[0] is settings:
            return self._effective[1]
        configured = validation.clean(settings.options_for(self.name), CONFIGURABLE, "option")
        self.check_options(configured)
        effective = {**settings.defaults, **self.options, **configured, **self.chosen}
        self._effective = (settings, effective)
        return effective

    def option(self, name: str) -> Any:
        return self.effective_options().get(name)

    @property
    def unique(self) -> bool | Debounce:
        return self.effective_options().get("unique", False)  # type: ignore[no-any-return]

    @property
    def atomic(self) -> bool:
        return self.effective_options().get("atomic", False)  # type: ignore[no-any-return]

    @property
    def limit(self) -> Limit | None:
        return self.effective_options().get("limit")

    def secret_paths(self) -> list[list[Any]]:
        """Where the arguments that `secret` names are, in the form that `masking` takes."""
        return [[name] for name in self.option("secret") or ()]

    # Enqueueing

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> "models.Job":
        """Store a job for this call, in the caller's transaction, and return it.

        Raises InvalidJob if an argument would not arrive as it was given, and DuplicateJob if the
        job's own `id` is taken.
        """
        return enqueue_one(self.prepare(*args, **kwargs))

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> "models.Job":
        """As `enqueue`, for async code."""
        return await sync_to_async(partial(self.enqueue, *args, **kwargs))()

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Prepared[R]:
        """Check a call without storing it, for `enqueue_many` or a flow's `run` and `undo`."""
        return self.prepare_named(self.arguments.bind(args, kwargs))

    def prepare_named(self, named: Mapping[str, Any]) -> Prepared:
        """As `prepare`, with the arguments by parameter name."""
        args = self.arguments.encode(named)
        if layers.must_wait_for_thread():
            finish = partial(self.prepare_encoded, args)
            placeholder = Template(worker=self.name)
            return layers.Unfinished(placeholder, args, finish=finish, context=copy_context())
        return self.prepare_encoded(args)

    def prepare_encoded(self, args: str, provided: Mapping[str, Any] | None = None) -> Prepared:
        """`provided` stands in for what middleware would add to `meta` here and now."""
        template = self.template() if provided is None else self._new_template(provided)
        if in_doubt := self.arguments.names_in_doubt(args):
            template = self._allow_for_doubt(template, in_doubt)
        effective = self.effective_options()
        unique = effective.get("unique")
        limit = effective.get("limit")
        fair = effective.get("fair")
        if not (unique or limit or fair):
            return Prepared(template, args)
        if fair and "fair" not in self.chosen:  # `using()` gives the key itself, not a format.
            fair = keys.format_key(fair, self.arguments, args, template.meta)
        unique_key = None
        if isinstance(unique, Debounce) and unique.key:
            unique_key = keys.debounced(unique.key, template, self.arguments, args)
        elif unique:
            unique_key = keys.unique(template, self.arguments, args)
        return Prepared(
            template,
            args,
            unique_key,
            gate=keys.gate(limit, self.arguments, args, template.meta) if limit else None,
            gate_width=limit.width if limit else 0,
            lane=fairness.lane_of(fair) if fair else None,
        )

    def _allow_for_doubt(self, template: Template, in_doubt: list[str]) -> Template:
        """No key may read one of these parameters. If one is secret, then all of them are."""
        formats = _key_formats(self.effective_options())
        if "fair" in self.chosen:
            formats.pop("fair", None)
        if self.batching and self.batching.key:
            formats["batch"] = self.batching.key
        keys.refuse_doubt(formats.values(), in_doubt, self.name)
        declared = self.option("secret") or ()
        if not any(name in declared or masking.is_secret(name) for name in in_doubt):
            return template
        paths = self.secret_paths() + [[name] for name in in_doubt]
        meta = serialization.loads(template.meta) | {masking.PATHS_META_KEY: paths}
        return replace(template, meta=serialization.dumps(meta))

    @cached_property
    def arguments(self) -> Arguments:
        return arguments_of(self.function, self.name)

    def template(self) -> Template:
        """What this worker's jobs have in common. It is kept, unless middleware adds to `meta`."""
        settings = conf.settings()
        if self._template and self._template[0] is settings:
            return self._template[1]
        template = self._new_template(self.provided_meta())
        is_constant = not any(hasattr(wrapper, "meta") for wrapper in settings.wrappers)
        self._template = (settings, template) if is_constant else None
        return template

    def provided_meta(self) -> dict[str, Any]:
        """What middleware adds to the `meta` of a job that is enqueued here and now."""
        providers = [layer for layer in conf.settings().wrappers if hasattr(layer, "meta")]
        return {key: value for layer in providers for key, value in layer.meta().items()}

    def _new_template(self, provided: Mapping[str, Any]) -> Template:
        effective = self.effective_options()
        given = {name: value for name, value in effective.items() if name in options.JOB}
        given.pop("fair", None)  # It can differ from job to job.
        if "when" in given and "after" not in given:
            raise InvalidJob("when needs after.", "when")
        if isinstance(self.unique, Debounce):
            given |= {"delay": self.unique.period, "at_most": self.unique.at_most}
        if provided:
            meta = {**provided, **given.get("meta", {})}
            given |= validation.clean({"meta": meta}, options.JOB, "")
            given["scope"] = {key: given["meta"][key] for key in provided if key[:1] != "_"}
        # A job lists its own secrets, since not every process that shows it knows its worker.
        given["meta"] = dict(given.get("meta", {}))
        given["meta"].pop(masking.PATHS_META_KEY, None)  # It may be a copy of another job's meta.
        if paths := self.secret_paths():
            given["meta"][masking.PATHS_META_KEY] = paths
        given["meta"].pop(ON_DISCARD_META_KEY, None)
        if on_discard := effective.get("on_discard"):
            given["meta"][ON_DISCARD_META_KEY] = on_discard
        for name in ("tags", "meta"):
            if name in given:
                given[name] = serialization.dumps(given[name])
        return Template(worker=self.name, **given)

    def gate(self, args: str, meta: str) -> str | None:
        """The key of the limit that a stored job counts against. None if it no longer fits one."""
        limit = self.limit
        try:
            return keys.gate(limit, self.arguments, args, meta) if limit else None
        except Exception:  # Decoding runs the project's code. The attempt will report the error.
            return None

    # Scheduling

    def schedule(self, name: str, **given: Unpack[ScheduleOptions]) -> "models.Schedule":
        """Store a schedule for this worker, or replace the one that has this name.

        It takes the options of `@periodic`, and is stored in the caller's transaction.
        """
        return stored.store(self, name, layers.current_scope(), given)

    async def aschedule(self, name: str, **given: Unpack[ScheduleOptions]) -> "models.Schedule":
        """As `schedule`, for async code."""
        return await sync_to_async(self.schedule)(name, **given)

    # Running

    @overload
    def batch(self, function: H, /, **given: Unpack[BatchOptions]) -> H: ...
    @overload
    def batch(self, /, **given: Unpack[BatchOptions]) -> Callable[[H], H]: ...
    def batch(self, function: Any = None, /, **given: Unpack[BatchOptions]) -> Any:
        """Declare a function that runs up to `size` of this worker's jobs in one call."""

        def declare(handler: H) -> H:
            # Nodes use the declared worker, of which this may be a copy made by `using()`.
            declared = registry.get(self.name)
            declared.batching = Batching(declared, handler, **given)
            return handler

        return declare if function is None else declare(function)

    def backoff(self, attempt: int) -> float:
        """Seconds to wait after a failed attempt."""
        custom = self.option("backoff")
        if custom:
            try:
                return validation.duration(custom(attempt))
            except Exception:
                logger.exception("The backoff of %s failed, so the default is used.", self.name)
        return default_backoff(attempt)


def _key_formats(given: Mapping[str, Any]) -> dict[str, str]:
    """The key formats among these options, by option."""
    formats = {name: getattr(given.get(name), "key", None) for name in ("limit", "unique")}
    return {name: key for name, key in (formats | {"fair": given.get("fair")}).items() if key}


def default_backoff(attempt: int) -> float:
    """Seconds: 20, 50, 100 and so on, and up to 30 more so that failures do not retry together."""
    return min(attempt**2 * 10 + 10 + random.uniform(0, 30), validation.LONGEST)


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, T], /) -> Worker[P, T]: ...


@overload
def worker(function: Callable[P, T], /, **declared: Unpack[Declaration]) -> Worker[P, T]: ...
@overload
def worker(**declared: Unpack[Declaration]) -> _Decorator: ...
def worker(function: Any = None, /, **declared: Unpack[Declaration]) -> Any:
    """Declare a function as a worker: `@worker`, or `@worker(queue="mail", …)`."""

    def declare(function: Callable[P, T]) -> Worker[P, T]:
        if not callable(function) or not hasattr(function, "__qualname__"):
            raise InvalidJob(f"@worker takes a function, not {function!r}; options go by name.")
        declared_worker = Worker(function, **declared)
        registry.register(declared_worker)
        return declared_worker

    return declare if function is None else declare(function)


# For a worker that is given by name, with its arguments as a dict


def resolve(worker: Worker[..., Any] | str) -> Worker[..., Any]:
    if isinstance(worker, Worker):
        return worker
    return (isinstance(worker, str) and registry.find(worker)) or registry.get(worker)


def enqueue(
    worker: Worker[..., Any] | str,
    args: Mapping[str, Any] | None = None,
    **given: Unpack[JobOptions],
) -> "models.Job":
    """Enqueue a job for a worker or its name, with arguments by parameter name."""
    named = validation.clean({"args": args}, {"args": validation.mapping}, "option").get("args", {})
    found = resolve(worker)
    return enqueue_one((found.using(**given) if given else found).prepare_named(named))


async def aenqueue(
    worker: Worker[..., Any] | str,
    args: Mapping[str, Any] | None = None,
    **given: Unpack[JobOptions],
) -> "models.Job":
    """As `enqueue`, for async code."""
    return await sync_to_async(enqueue)(worker, args, **given)
