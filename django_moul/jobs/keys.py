"""The keys under which jobs count as the same: for a limit, for fairness, or as duplicates.

A key format is a format string over a job's arguments, which can also read `{meta[name]}`.
"""

import re
from collections.abc import Callable, Collection
from string import Formatter
from typing import Any

import msgspec

from django_moul import serialization, validation
from django_moul.exceptions import InvalidJob
from django_moul.jobs import model_arguments
from django_moul.jobs.arguments import POSITIONAL, Arguments, resolve
from django_moul.jobs.insert import Template
from django_moul.options import Duration
from django_moul.rules.limits import Limit, digest
from django_moul.validation import signature

DEFAULT_PERIODS = 10  # `at_most`, unless it is given.

_CHECKS = {
    "period": validation.positive_duration,
    "key": validation.key_format,
    "at_most": validation.positive_duration,
}


class Debounce:
    """One job for a burst of enqueues, with the latest arguments.

    It is due `period` after the last enqueue, or `at_most` after the first if that is sooner. `key`
    is a format string over the job's arguments and `meta`; without it, all arguments are the key.
    """

    def __init__(
        self, period: Duration, *, key: str | None = None, at_most: Duration | None = None
    ) -> None:
        given = {"period": 0 if period is None else period, "key": key, "at_most": at_most}
        cleaned = validation.clean(given, _CHECKS, "option")
        self.period: float = cleaned["period"]
        self.key = key
        by_default = min(DEFAULT_PERIODS * self.period, validation.LONGEST)
        self.at_most: float = cleaned.get("at_most", by_default)
        if self.at_most < self.period:
            raise InvalidJob("at_most must be as long as the period, or longer.", "at_most")

    def __repr__(self) -> str:
        return f"Debounce({self.period:g}, key={self.key!r}, at_most={self.at_most:g})"


def check_format(key: str, function: Callable[..., Any], worker: str, option: str) -> None:
    """Refuse a key format that could fit none of this function's jobs."""
    parameters = signature(function).parameters
    for field in _fields_in(key):
        name, _, attribute = field.partition(".")
        if attribute and name in parameters:
            codec = model_arguments.codec_for(resolve(function, parameters[name].annotation))
            if codec and attribute not in ("pk", codec.model._meta.pk.attname):
                raise InvalidJob(
                    f"The key {key!r} of {worker} cannot read {field}, since a job stores only the "
                    f"primary key. Use {{{name}}}, or pass that value as another argument.",
                    option,
                )
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    known = [*parameters, "meta"]
    for name in _names_in(key):
        if name not in known:
            hint = validation.hint(name, known)
            raise InvalidJob(f"{worker} has no parameter for the key {name!r}.{hint}", option)


def refuse_doubt(formats: Collection[str], in_doubt: list[str], worker: str) -> None:
    """A key made from the wrong argument would merge, or hold back, the wrong jobs."""
    for name in in_doubt:
        if any(name in _names_in(key) for key in formats):
            raise InvalidJob(
                f"A decorator may supply some of the arguments of {worker}, so positions "
                f"do not tell which is which. For its key, pass {name!r} by keyword.",
                "args",
            )


def _fields_in(key: str) -> list[str]:
    return [field for _, field, _, _ in Formatter().parse(key) if field is not None]


def _names_in(key: str) -> list[str]:
    return [re.split(r"[.[]", field)[0] for field in _fields_in(key)]


def check_secret(name: str, fair: str | None, function: Callable[..., Any], worker: str) -> None:
    """Refuse a `secret` that would hide nothing, or that a `fair` key would store and show."""
    parameters = signature(function).parameters
    named = [each.name for each in parameters.values() if each.kind is not each.VAR_KEYWORD]
    takes_any_name = len(named) < len(parameters) and name not in parameters
    if name not in named and not takes_any_name:
        hint = validation.hint(name, named)
        raise InvalidJob(f"{worker} takes no argument {name!r} to keep secret.{hint}", "secret")
    if name in _names_in(fair or ""):
        raise InvalidJob(f"A fair key is shown, so it cannot read the secret {name!r}.", "fair")


def format_key(key: str, arguments: Arguments, args: str, meta: str) -> str:
    """Fill in a key format for a job. A parameter that is named `meta` hides the job's meta."""
    named = arguments.defaults | arguments.decode(args)
    values = {name: _in_order(value) for name, value in named.items()}
    if "meta" in key and "meta" not in values:
        values["meta"] = serialization.loads(meta)
    try:
        return key.format_map(values)
    except Exception as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        message = f"The arguments or meta of {arguments.worker} do not fit the key {key!r}: {why}."
        raise InvalidJob(message, "args") from None


def _in_order(value: Any) -> Any:
    """A set prints in an order that differs between processes."""
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else value


def gate(limit: Limit, arguments: Arguments, args: str, meta: str) -> str:
    shared_by = ("group", limit.group) if limit.group else ("worker", arguments.worker)
    return digest(*shared_by, format_key(limit.key, arguments, args, meta) if limit.key else "")


def debounced(key: str, template: Template, arguments: Arguments, args: str) -> str:
    """As `unique`, with a key format in place of all the arguments."""
    scope = msgspec.json.encode(template.scope, order="sorted").decode()
    value = format_key(key, arguments, args, template.meta)
    return digest(template.worker, template.queue, scope, value)


def unique(template: Template, arguments: Arguments, args: str) -> str:
    """An argument left at its default is the same as one left out, and order does not count."""
    named = arguments.decode(args)
    in_doubt = arguments.names_in_doubt(args)
    given = {
        name: value
        for name, value in serialization.loads(args).items()
        if name != POSITIONAL
        and (name in in_doubt or not _is_default(arguments, name, named[name]))
    }
    canonical = msgspec.json.encode((template.scope, given), order="sorted")
    return digest(template.worker, template.queue, canonical.decode())


def _is_default(arguments: Arguments, name: str, value: object) -> bool:
    """By `repr`, since 1, 1.0 and True are equal, and a handler may tell them apart."""
    if name not in arguments.defaults:
        return False
    return repr(_in_order(value)) == repr(_in_order(arguments.defaults[name]))
