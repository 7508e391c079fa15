"""A call's arguments as a JSON object by parameter name, and back.

A decorator may read, rename or supply arguments, so a decorated function must be called just as it
was enqueued. Its stored arguments therefore also list, under the key "*", those that were given by
position. A deploy may add or remove a decorator, so every function can run either form.
"""

import inspect
import typing
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ContextDecorator, suppress
from functools import lru_cache, partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import msgspec
from asgiref.sync import SyncToAsync

from django_moul import serialization, validation
from django_moul.exceptions import InvalidJob
from django_moul.jobs import model_arguments
from django_moul.jobs.model_arguments import ModelCodec
from django_moul.serialization import Codec, structure
from django_moul.validation import signature

Parameter = inspect.Parameter

POSITIONAL = "*"

_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_join = msgspec.json.Encoder().encode
_codec = lru_cache(maxsize=256)(Codec)


def arguments_of(function: Callable[..., Any], worker: str) -> "Arguments":
    wrappers = list(_wrappers(function))
    return _CallAsMade(function, worker, wrappers) if wrappers else Arguments(function, worker)


class Arguments:
    """One function's parameters. `*args` is stored as a list; `**kwargs` sit beside the others."""

    def __init__(self, function: Callable[..., Any], worker: str) -> None:
        self.worker = worker
        self.signature = signature(function)
        self.codecs: dict[str, Codec | ModelCodec] = {}
        self.models: dict[str, ModelCodec] = {}  # Those of the codecs that carry model instances.
        self.other: Codec | None = None  # The codec of `**kwargs`.
        self.rest: str | None = None  # The name of `*args`.
        self.positional: list[str] = []
        self.required: set[str] = set()
        self.defaults: dict[str, Any] = {}
        self.by_name = True  # Whether every argument can be passed by keyword.
        shape = []
        for name, parameter in self.signature.parameters.items():
            annotation = resolve(function, parameter.annotation, parameter.default is None)
            shape.append((name, parameter.default is Parameter.empty, str(annotation)))
            self._add(parameter, annotation)
        # Nodes compare this, to learn whether another has a different version of the function.
        self.checksum = zlib.crc32(repr(shape).encode())

    def _add(self, parameter: Parameter, annotation: Any) -> None:
        name = parameter.name
        if parameter.kind is Parameter.VAR_KEYWORD:
            self.other = Codec(annotation)
            return
        if parameter.kind is Parameter.VAR_POSITIONAL:
            self.rest = name
            annotation = list[annotation]
        elif parameter.default is Parameter.empty:
            self.required.add(name)
        else:
            self.defaults[name] = parameter.default
        if parameter.kind <= Parameter.POSITIONAL_OR_KEYWORD:
            self.positional.append(name)
        if parameter.kind in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL):
            self.by_name = False
        if model_codec := model_arguments.codec_for(annotation):
            self.models[name] = model_codec
        self.codecs[name] = model_codec or Codec(annotation)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name. `Signature.bind` would cost as much as all of `prepare`."""
        named = dict(zip(self.positional, args, strict=False))
        named |= kwargs
        if len(named) == len(args) + len(kwargs):
            return named
        count = len(self.positional)
        if not self.rest or len(args) <= count or self.rest in kwargs:
            raise InvalidJob(f"{self.worker} got too many arguments, or one twice.", "args")
        return self.bind(args[:count], kwargs) | {self.rest: args[count:]}

    def encode(self, named: Mapping[str, Any]) -> str:
        self.check_names(named)
        parts = {}
        size = 0
        for name, value in named.items():
            try:
                data = (self.codecs.get(name) or self._other(name)).encode(value)
            except ValueError as error:
                raise self._refusal(name, error) from None
            parts[name] = msgspec.Raw(data)
            size += len(data)
            if size > serialization.MAX_BYTES:
                break
        data = _join(parts)
        if len(data) > serialization.MAX_BYTES:
            raise InvalidJob(f"The arguments of {self.worker} are larger than 1 MiB.", "args")
        return data.decode()

    def decode(self, text: str | bytes) -> dict[str, Any]:
        """Stored arguments, as the handler will receive them."""
        named: dict[str, Any] = _split(text)
        if named.keys() != self.codecs.keys():
            if POSITIONAL in named:
                named = self._from_listed(named)
            self.check_names(named)
        for name, raw in named.items():
            try:
                named[name] = (self.codecs.get(name) or self._other(name)).decode(raw)
            except msgspec.ValidationError as error:
                raise self._refusal(name, f"does not fit its annotation: {error}") from None
        return named

    def _from_listed(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Name by their places the arguments that were stored while this had a decorator."""
        named = self.bind(*_separate(stored))
        if self.rest and isinstance(named.get(self.rest), tuple):
            named[self.rest] = _join(named[self.rest])
        return named

    def decode_request(self, text: str | bytes) -> dict[str, Any]:
        """As `decode`, for JSON that a person wrote: a misspelt field must not just be ignored."""
        self.check_names(_split(text))
        named = self.decode(text)
        for name, sent in serialization.loads(text).items():
            if sent != named[name]:
                for field, known in structure.dropped_fields(sent, named[name]):
                    message = (
                        f"Argument {name!r:.100} of {self.worker} has no field {field!r:.100}."
                    )
                    raise InvalidJob(message + validation.hint(field, known), "args")
        return named

    def take_positional(self, named: dict[str, Any]) -> list[Any]:
        """Remove and return the arguments to pass by position. Needed unless `by_name`."""
        args = [named.pop(name, self.defaults.get(name)) for name in self.positional]
        return [*args, *named.pop(self.rest, ())] if self.rest else args

    def names_in_doubt(self, text: str) -> list[str]:
        """The parameters whose values the names in these stored arguments do not tell."""
        return []

    def check_names(self, named: Mapping[str, Any]) -> None:
        if POSITIONAL in named:
            raise InvalidJob(f"{self.worker} takes no argument named {POSITIONAL!r}.", "args")
        if not self.other and not named.keys() <= self.codecs.keys():
            name = next(name for name in named if name not in self.codecs)
            message = f"{self.worker} has no parameter {name!r:.100}."
            raise InvalidJob(message + validation.hint(name, self.codecs), "args")
        if not self.required <= named.keys():
            missing = ", ".join(map(repr, sorted(self.required - named.keys())))
            raise InvalidJob(f"{self.worker} needs the argument {missing}.", "args")

    def _other(self, name: str) -> Codec:
        assert self.other
        serialization.PLAIN.encode({name: None})  # The caller chose this name, so check it too.
        return self.other

    def _refusal(self, name: str, why: object) -> InvalidJob:
        return InvalidJob(f"Argument {name!r:.100} of {self.worker} {why}.", "args")


# Decorated functions


class _Wrapper(NamedTuple):
    signature: inspect.Signature  # Its own, and not the one that `functools.wraps` has it claim.
    supplied: int | None = None  # The arguments that it puts first. Only a partial's are known.

    @property
    def positional(self) -> list[str]:
        parameters = self.signature.parameters.values()
        return [each.name for each in parameters if each.kind <= Parameter.POSITIONAL_OR_KEYWORD]


def _wrappers(function: Any) -> Iterator[_Wrapper]:
    """The wrappers around a function that may read or change a call, outermost first."""
    while hasattr(function, "__wrapped__"):
        if "__signature__" in getattr(function, "__dict__", {}):
            return  # This decorator has told the truth about itself.
        if isinstance(function, partial):
            yield _Wrapper(signature(function, follow_wrapped=False), len(function.args))
        elif not _is_known_to_pass_calls_on(function):
            own = _own_signature(function)
            has_rest = any(kind is Parameter.VAR_POSITIONAL for _, kind, _ in _outline(own))
            if has_rest or _outline(own) != _outline(signature(function.__wrapped__)):
                yield _Wrapper(own)
        function = function.__wrapped__


def _is_known_to_pass_calls_on(function: Any) -> bool:
    """True of `lru_cache`, `sync_to_async` and context managers such as `transaction.atomic`."""
    if type(function) is FunctionType:
        return function.__code__ is ContextDecorator()(len).__code__
    return type(function) in (type(_codec), SyncToAsync)


def _own_signature(function: Any) -> inspect.Signature:
    # `isinstance` would be deceived by a proxy, such as one of wrapt's.
    body = function if type(function) in (FunctionType, MethodType) else function.__call__
    if not hasattr(body, "__code__"):  # It is written in C.
        return signature(lambda *args, **kwargs: None)
    return signature(body, follow_wrapped=False)


def _outline(of: inspect.Signature) -> list[tuple[str, object, bool]]:
    return [(each.name, each.kind, each.default is each.empty) for each in of.parameters.values()]


def _separate(named: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that are listed under POSITIONAL, and the others."""
    keywords = dict(named)
    labels = keywords.pop(POSITIONAL)
    if isinstance(labels, msgspec.Raw):
        labels = serialization.loads(labels)
    try:
        return tuple([keywords.pop(label) for label in labels]), keywords
    except (KeyError, TypeError):
        message = f"{POSITIONAL!r} must list the arguments to pass by position, once each."
        raise InvalidJob(message, "args") from None


class _CallAsMade(Arguments):
    """The names of positional arguments are only labels here, and cannot change the call.

    A label chooses an annotation, and serves keys, searches and masking.
    """

    def __init__(self, function: Callable[..., Any], worker: str, wrappers: list[_Wrapper]) -> None:
        super().__init__(function, worker)
        self._outermost = wrappers[0]
        self._needs_positions = not self.by_name
        self.by_name = False
        self.other = self.other or serialization.PLAIN  # A wrapper may take keywords of its own.
        self.codecs[POSITIONAL] = Codec(list[str])
        self._labels = self.positional
        for wrapper in reversed(wrappers):
            self._labels = self._seen_through(wrapper, self._labels)
        self._extra = serialization.PLAIN  # The codec of each of `*args`.
        if self.rest:
            self._extra = Codec(resolve(function, self.signature.parameters[self.rest].annotation))

    def _seen_through(self, wrapper: _Wrapper, inner: list[str]) -> list[str]:
        """The labels of a wrapper's positions, given those of the function inside it."""
        own = wrapper.positional
        for name, inner_name in zip(own, inner, strict=False):
            if inner_name in self.models:
                continue  # A wrapper that has another name for a row may well want its key.
            if name not in self.codecs and inner_name not in own:  # It may only be renamed.
                self.codecs[name] = self.codecs.get(inner_name, serialization.PLAIN)
        return own + [name for name in inner[wrapper.supplied :] if name not in own]

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if not args and not self._needs_positions:
            return kwargs
        if self.rest in kwargs:
            raise InvalidJob(f"{self.worker} cannot take a keyword named {self.rest!r}.", "args")
        labels = self._choose_labels(args, kwargs)
        rest = {}
        extra = [index for index, label in enumerate(labels) if label.startswith("*")]
        if self.rest and extra and extra[0] + len(extra) == len(args):
            # The function's own `*args` are stored as one list, as they are without a decorator.
            labels = labels[: extra[0]]
            rest[self.rest] = args[extra[0] :]
        return dict(zip(labels, args, strict=False)) | rest | kwargs | {POSITIONAL: labels}

    def _choose_labels(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
        """Parameters whose annotations fit, allowing for any that a wrapper puts first."""
        own = [name for name in self._outermost.positional if name not in kwargs]
        free = [name for name in self._labels if name not in kwargs and name not in own]
        extra = [f"*{index}" for index in range(len(args))]
        missing = len(own) + len(self.required.intersection(free)) - len(args)
        for skipped in (max(missing, 0), *range(len(free) + 1)):
            labels = [*own, *free[skipped:], *extra][: len(args)]
            if all(map(self._fits, labels, args)):
                return labels
        # The wrapper converts some value, or it cannot be stored and `encode` will say why.
        labels = [*own, *free[max(missing, 0) :], *extra][: len(args)]
        for index, value in enumerate(args):
            if not self._fits(labels[index], value) and self._fits(f"#{index}", value):
                labels[index] = f"#{index}"
        return labels

    def _fits(self, label: str, value: object) -> bool:
        if label in self.models and self.models[label].is_bare_key(value):
            return False  # A wrapper that loads the row itself must be given the key.
        try:
            (self.codecs.get(label) or self._other(label)).encode(value)
        except ValueError:
            return False
        return True

    def _other(self, name: str) -> Codec:
        """A label like "*2" stands for one of `*args`, and "#2" for an unannotated position."""
        codec = super()._other(name)
        return {"*": self._extra, "#": serialization.PLAIN}.get(str(name)[:1], codec)

    def _from_listed(self, stored: dict[str, Any]) -> dict[str, Any]:
        return stored

    def names_in_doubt(self, text: str) -> list[str]:
        """Unless a call fills every position, a wrapper may add to it and so shift the others."""
        named = serialization.loads(text)
        listed = named.get(POSITIONAL)
        own = self._outermost.positional
        if listed is None or (set(listed) <= set(own) and self.rest not in named):
            return []
        unnamed = [name for name in self._labels if name in listed or name not in named]
        if self.rest:
            unnamed.append(self.rest)
        return [] if unnamed == listed else [name for name in unnamed if name not in own]

    def check_names(self, named: Mapping[str, Any]) -> None:
        """Only the outermost wrapper's own parameters are certain."""
        listed = [name for name in self.positional if self._needs_positions and name in named]
        args, keywords = _separate({POSITIONAL: listed, **named})
        if self.rest:
            keywords.pop(self.rest, None)
        try:
            self._outermost.signature.bind(*args, **keywords)
        except TypeError as error:
            raise InvalidJob(f"{self.worker} cannot be called so: {error}.", "args") from None

    def take_positional(self, named: dict[str, Any]) -> list[Any]:
        if POSITIONAL not in named:  # The arguments were given by name, as over REST.
            return super().take_positional(named) if self._needs_positions else []
        args = [named.pop(label) for label in named.pop(POSITIONAL)]
        return [*args, *named.pop(self.rest, ())] if self.rest else args


# Annotations


def result_codec(function: Callable[..., Any]) -> Codec:
    try:
        return _codec(resolve(function, signature(function).return_annotation))
    except (TypeError, ValueError):  # It has no signature, or an annotation that cannot be hashed.
        return serialization.PLAIN


def resolve(function: Callable[..., Any], annotation: Any, optional: bool = False) -> Any:
    """One annotation at a time, so that a name imported only for type checkers spoils no other."""
    if annotation is not Parameter.empty:
        with suppress(Exception):
            holder = SimpleNamespace(__annotations__={"it": annotation})
            scope = getattr(inspect.unwrap(function), "__globals__", {})
            resolved = typing.get_type_hints(holder, scope, include_extras=True)["it"]
            return resolved | None if optional else resolved
    return Any
