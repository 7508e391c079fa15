"""Hiding passwords, tokens and card numbers from the people who look at jobs.

A value is secret if its worker's `secret` option names it, or if the name beside it says so: a key,
a parameter, the first of a pair, or a name in text. Nothing tells where a value in free text ends,
so the rest of its line is hidden. A `Masker` finds a job's secrets, and then also hides them where
they turn up without a name, as in an error. All of this takes time in proportion to the text.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

MASK = "********"
TASK_META_KEY = "task"  # The django.tasks backend puts this in the meta of its jobs.
# Under this key of its meta, a job lists the paths to the arguments that `secret` names.
PATHS_META_KEY = "_hidden"
LONGEST_STEP_VALUE = 10_000  # Characters of JSON. A step's longer value is not read.

# A secret shorter than this would match ordinary text, so it is hidden only beside its name.
MIN_SECRET_CHARACTERS = 3
# A secret shorter than this is hidden only as a whole word: the PIN 1234 is not in 912345.
MIN_EMBEDDED_CHARACTERS = 7
# Any piece of a secret that is this long is hidden, since an error may quote only a part.
PIECE_CHARACTERS = 12
# The pieces of a secret longer than this do not overlap, or they would fill the memory.
LONG_SECRET_CHARACTERS = 10_000

# These three read a name as lower-case words joined by "_".
_SECRET_NAME = re.compile(
    r"""secret | token | passw | pass_?(phrase|code) | credential | signature | bearer | cookie
    | authori[sz]ation | (api|access|private|auth|signing|licen[cs]e)_?key | mnemonic
    | (credit|debit)_?card | (card|cc|account|routing|security)_?(num|no(_|$))
    | sess(ion)?_?(id|key|data) | session$
    | ((verif|confirm)[a-z]{0,10}|activation|security|auth|access|reset|recovery|backup|login
        |sms|mfa|2_?fa|time)_?code
    | (^|_)(keys?|auth|pass|pwd?|pin|[th]?otp|jwt|dsn|card|cvv|cvc|ssn|iban)(_|$)""",
    re.VERBOSE,
)
# Such a name describes a secret, or uses one of those words in another sense.
_HARMLESS_NAME = re.compile(
    r"""_(count|limit|length|type|name|title|label|brand|at|usage|used|budget)$
    | ^(max|min|num|n|total|input|output|prompt|completion)(_[a-z]+)?_tokens$ | ^tokeni[sz]er?$
    | ^(idempotency|cache|sort|primary|foreign|partition|public|routing|object|s_3)_keys?$""",
    re.VERBOSE,
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")

_LIKE_A_TOKEN = re.compile(r"[\w.~+/=-]{12,}")
_UNPUNCTUATED = re.compile(r"""[^\s"'\\&,;<>()\[\]{}]+""")
_BARE_NAME = re.compile(r"[\w.-]{1,60}")
_SECRET_IN_A_QUERY = ("code", "sig")  # OAuth's and Azure's; too common to hide elsewhere.

_SIGN_OF_A_SECRET = re.compile(r"[=:%(\[]|--|earer ")  # Every pattern below needs one.
# A name in text, with what separates it from its value. One group matches, and holds the name.
_NAME_IN_TEXT = re.compile(
    r"""(?<=[?&]) (?P<query>[\w.-]++) \]? =
    | [(\[] b?\\?["'] (?P<pair>[\w.-]++) \\?["'] , [ \t]*+
    | (?<![\w-]) -- (?P<option>[\w-]++) [ \t]++ (?![-=:])
    | (?<![\w.-]) (?<!://) (?P<name>[\w.-]++)
        (?: %3[Dd] | \\?["']? \]? [ \t]*+ (?: =>?+(?!=) | : ) [ \t]*+ )""",
    re.VERBOSE,
)
# Python prints an exception's class with its module, unless it is built in.
_EXCEPTION_CLASS = re.compile(r"(?:Error|Exception|\.[A-Z]\w{0,60}[A-Z][a-z]\w{0,60}): $")
_REST_OF_LINE = re.compile(r"[^\r\n]*")
_REST_OF_QUERY_FIELD = re.compile(r"[^\s&]*")
# The first group of each is a secret. Repeats are bounded, so that no text takes quadratic time.
_NAMELESS_SECRETS = (
    # A URL's password runs to the last "@". A web host with a port and a path only looks like one.
    re.compile(r"""://(?!(?:localhost|[\w-]+\.[\w.-]+):\d+[/?])[^\s/:"]{0,200}:([^\s"]{1,500})@"""),
    re.compile(r"://([\w-]{20,200})@"),  # A token in place of the user.
    re.compile(r"\b[Bb]earer ([\w.~+/=-]{6,})"),
)

Span = tuple[int, int]

_task_parameters: dict[str, Sequence[str]] = {}


def declare_task(worker: str, parameters: Sequence[str]) -> None:
    """Name a django.tasks task's positional arguments, which are stored as a bare list.

    A last name that starts with "*" stands for all further arguments.
    """
    _task_parameters[worker] = parameters


@lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    """Whether a value of this name is hidden, however the name is spelt."""
    words = "_".join(_WORD.findall(name)).lower()
    # The second spelling catches a name whose capitals do not begin words, as in "passWord".
    is_suspect = _SECRET_NAME.search(words) or _SECRET_NAME.search(name.lower())
    return bool(is_suspect) and not _HARMLESS_NAME.search(words)


def erase(args: Any, meta: Any) -> list[Any]:
    """Overwrite the arguments that the worker's `secret` option names, and return their values."""
    paths = meta.get(PATHS_META_KEY)
    if not isinstance(paths, list) or not all(path and isinstance(path, list) for path in paths):
        return []  # Before this key was reserved, a project could keep anything under it.
    places = [place for path in paths for place in _follow(path, args)]
    erased = [holder[key] for holder, key in places]
    for holder, key in places:
        holder[key] = MASK
    return erased


def _follow(path: list[Any], holder: Any) -> list[tuple[Any, Any]]:
    """A path is made of keys. Within a list, its last part is the start and stop of a slice."""
    *parents, wanted = path
    for parent in parents:
        holder = holder.get(parent, {})
    if isinstance(wanted, list):
        return [(holder, place) for place in range(len(holder))[slice(*wanted)]]
    # A decorator may pass on its positional arguments in any order, so any may be the wanted one.
    positional = [] if parents else holder.get("*", [])
    is_by_name = wanted in holder and wanted not in positional
    return [(holder, key) for key in ([wanted] if is_by_name else positional)]


class Masker:
    """Hides the secrets of a job, given its worker's name and its decoded JSON.

    `steps` has the values of its steps, by name.
    With no arguments it knows no job, and hides only what has a secret name beside it.
    """

    def __init__(
        self,
        worker: str = "",
        args: Any = None,
        meta: Any = None,
        result: Any = None,
        steps: Mapping[str, Any] = {},
    ) -> None:
        self._pieces: dict[int, set[str]] = {}  # Of the secrets that are known, by length.
        self._has_lost_secrets = False  # They were erased, so they cannot be recognised.
        self._parameters = _parameters_of_task(worker, args, meta)
        self._args = self.add_job(worker, args, meta)
        self._add_named(result)
        for name, value in steps.items():
            self.add_step(name, value)

    # Finding secrets

    def add_job(self, worker: str, args: Any, meta: Any) -> Any:
        """Learn a job's secrets, and return its arguments without the named ones."""
        if isinstance(meta, dict) and PATHS_META_KEY in meta:
            args = deepcopy(args)
            declared = erase(args, meta)
            self._has_lost_secrets |= MASK in declared
            self._add(declared)
        parameters = _parameters_of_task(worker, args, meta)
        if parameters is not None and isinstance(args.get("args"), list):
            # If this process has not imported the task, any of its arguments may be a password.
            names = parameters or ["secret"]
            args = args | {"args": args["args"].copy()}
            for place, value in enumerate(args["args"]):
                if is_secret(names[min(place, len(names) - 1)]):
                    self._add(value)
                    args["args"][place] = MASK
        self._add_named(args)
        self._add_named(meta)
        return args

    def add_step(self, name: str, value: Any) -> None:
        self._add_named(value)
        if is_secret(name) and isinstance(value, dict):
            # A step such as "check auth" also returns plain words, which errors must still show.
            self._add(_LIKE_A_TOKEN.findall(json.dumps(list(value.values()))))
            self._add(value.get("value"))  # What an event brought to a step that waited for it.
        elif is_secret(name):
            self._add(value)

    def _add_named(self, value: Any) -> None:
        """Learn whatever has a secret name within this data."""
        if isinstance(value, str):
            for start, end in _named_spans(value):
                hidden = value[start:end]
                # An error would quote the value, which is only the start or a part of that text.
                parts = [*_UNPUNCTUATED.findall(hidden)[:1], *_LIKE_A_TOKEN.findall(hidden)]
                self._add_texts({hidden, *parts, *map(unquote, parts)})
        elif value and isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._add_named(key)
                (self._add if _holds_secret(value, key) else self._add_named)(item)

    def _add(self, secret: Any) -> None:
        """Learn everything within a secret value."""
        if isinstance(secret, dict | list):
            for item in secret.values() if isinstance(secret, dict) else secret:
                self._add(item)
        elif secret is not None and not isinstance(secret, bool):
            self._add_texts([str(secret)])
            self._add_named(secret)  # An error may quote the "abc" of "Bearer abc" alone.

    def _add_texts(self, secrets: Iterable[str]) -> None:
        for secret in secrets:
            for spelling in _spellings(secret):
                length = min(len(spelling), PIECE_CHARACTERS)
                stride = length if len(spelling) > LONG_SECRET_CHARACTERS else 1
                last = len(spelling) - length
                pieces = self._pieces.setdefault(length, set())
                pieces.update(spelling[at : at + length] for at in (*range(0, last, stride), last))

    # Hiding them

    @property
    def args(self) -> Any:
        """The job's arguments, masked."""
        return self.data(self._args)

    @property
    def named_args(self) -> Any:
        """As `args`, but a task's are by parameter name too, like those of any other job."""
        args = self.args
        if self._parameters is None:
            return args
        positional, keywords = args.get("args", []), args.get("kwargs", {})
        if not (isinstance(positional, list) and isinstance(keywords, dict)):
            return args
        names = [name for name in self._parameters if not name.startswith("*")]
        rest = {"args": positional[len(names) :]} if len(positional) > len(names) else {}
        return dict(zip(names, positional, strict=False)) | rest | keywords

    def data(self, value: Any) -> Any:
        """A masked copy of JSON data."""
        if isinstance(value, dict):
            return {self.text(key): self._item(value, key) for key in value}
        if isinstance(value, list):
            return [self._item(value, place) for place in range(len(value))]
        if isinstance(value, str):
            return self.text(value)
        return MASK if type(value) in (int, float) and self._is_quoted_in(str(value)) else value

    def returned(self, value: Any) -> Any:
        """A masked copy of a result or a step's value, which may repeat an erased argument."""
        is_opaque = self._has_lost_secrets and value is not None and not isinstance(value, bool)
        return MASK if is_opaque else self.data(value)

    def errors(self, errors: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A masked copy of `Job.errors`."""
        return [
            error | {part: self.text(error[part]) for part in ("message", "traceback")}
            for error in errors
        ]

    def error_line(self, line: str) -> str:
        """A masked copy of `Job.error`. It starts with a class, which is not a secret's name."""
        name, separator, message = line.partition(": ")
        return name + separator + self.text(message)

    def text(self, text: str) -> str:
        """Masked text, such as an error's message, a traceback or a log line."""
        parts: list[str] = []
        shown_from = 0
        for start, end in sorted([*_named_spans(text), *self._known_spans(text)]):
            if start > shown_from or not parts:
                parts += [text[shown_from:start], MASK]
            shown_from = max(shown_from, end)
        return "".join(parts) + text[shown_from:]

    def for_storage(self, text: str, limit: int) -> str:
        """Text that can still be masked by someone who has only its stored form.

        A reader may not know this job's secrets, and a cut may part a value from its name.
        """
        return self.text(text) if len(text) > limit or self._is_quoted_in(text) else text

    def _item(self, holder: Any, key: str | int) -> Any:
        return MASK if _holds_secret(holder, key) else self.data(holder[key])

    def _is_quoted_in(self, text: str) -> bool:
        return any(self._known_spans(text))

    def _known_spans(self, text: str) -> Iterator[Span]:
        # The list is a copy, since another of the job's threads may be adding a step.
        for length, pieces in list(self._pieces.items()):
            for start in range(len(text) - length + 1):
                end = start + length
                if text[start:end] in pieces and _stands_out(text, start, end):
                    yield start, end


def _parameters_of_task(worker: str, args: Any, meta: Any) -> Sequence[str] | None:
    """None if the job is no task, and no names if it is one that has not been declared here."""
    if not isinstance(args, dict) or not args.keys() <= {"args", "kwargs"}:
        return None
    is_task = isinstance(meta, dict) and TASK_META_KEY in meta
    return _task_parameters.get(worker, () if is_task else None)


def _holds_secret(holder: Any, key: str | int) -> bool:
    """Whether an item of a dict or a list has a secret name beside it."""
    if isinstance(key, str):
        # A header or a form's field may be given as {"name": …, "value": …}.
        return is_secret(key) or (key == "value" and _names_secret(holder.get("name")))
    # As in the pair ["Authorization", …], or in a command's [… "--password", …].
    before = holder[key - 1]
    return key > 0 and _names_secret(before) and (len(holder) == 2 or before.startswith("-"))


def _names_secret(value: object) -> bool:
    return isinstance(value, str) and bool(_BARE_NAME.fullmatch(value)) and is_secret(value)


def _named_spans(text: str) -> Iterator[Span]:
    """The stretches of text that what is beside them marks as secret."""
    if not _SIGN_OF_A_SECRET.search(text):
        return
    for pattern in _NAMELESS_SECRETS:
        yield from (match.span(1) for match in pattern.finditer(text))
    position = 0
    while match := _NAME_IN_TEXT.search(text, position):
        position = match.end()
        name = match[match.lastgroup or 0]
        is_named = is_secret(name) or match["query"] in _SECRET_IN_A_QUERY
        if is_named and not _EXCEPTION_CLASS.search(match[0]):
            rest = _REST_OF_QUERY_FIELD if match["query"] else _REST_OF_LINE
            value = rest.match(text, position)
            if value and value[0]:
                position = value.end()
                yield value.span()


def _stands_out(text: str, start: int, end: int) -> bool:
    """Whether a stretch of text is too long to be chance, or else is a whole word."""
    neighbours = text[start - 1 : start] + text[end : end + 1]
    is_in_a_word = any(each.isascii() and each.isalnum() for each in neighbours)
    return end - start >= MIN_EMBEDDED_CHARACTERS or not is_in_a_word


def _spellings(secret: str) -> set[str]:
    """A secret as it is, and as Python, JSON and URLs escape it."""
    if len(secret) < MIN_SECRET_CHARACTERS or secret == MASK:
        return set()
    escaped = (repr(secret)[1:-1], json.dumps(secret)[1:-1])
    data = secret.encode(errors="replace")
    return {secret, *escaped, quote(data), quote_plus(data)}
