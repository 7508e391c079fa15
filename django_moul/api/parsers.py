"""What a request says: its body, as jobs, ids, an event or a schedule, and its query."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any

import msgspec
from django.http import QueryDict
from rest_framework.parsers import BaseParser
from rest_framework.request import Request

from django_moul import options, serialization, validation
from django_moul.api.renderers import Refusal
from django_moul.exceptions import InvalidJob
from django_moul.flows import journal
from django_moul.jobs import registry
from django_moul.jobs.insert import Prepared
from django_moul.jobs.worker import Worker
from django_moul.operate.browse import Position

MAX_BODY = 10 * 2**20
MAX_JOBS = 1000

# One job's JSON without its spaces and escapes: the most arguments, and as much again for options.
MAX_JOB_BYTES = 2 * serialization.MAX_BYTES

Fields = dict[str, msgspec.Raw]  # Still JSON: only a worker knows the types of its arguments.

Allow = Callable[[str, bool], None]  # Given a worker, and whether there is meta; raises to refuse.

# A list would take memory for each of millions of tiny items. This skips those past the limit.
_FirstItems = msgspec.defstruct(
    "_FirstItems",
    [(f"item_{index}", msgspec.Raw, msgspec.Raw()) for index in range(MAX_JOBS + 1)],
    array_like=True,
)
_first_items = msgspec.json.Decoder(_FirstItems).decode
_object = msgspec.json.Decoder(Fields).decode
_KEYS = ("worker", "args", *options.JOB)
_SCHEDULE_KEYS = ("name", "scope", "cron", "every", "timezone", "spread", "enabled")
_NOT_JOBS = "The body must be a job's JSON object, or an array of them"


class Unread(BaseParser):
    """Leaves the body to `body`, even when a CSRF check looks into it for a form's token."""

    media_type = "*/*"

    def parse(self, *args: Any, **kwargs: Any) -> QueryDict:
        return QueryDict()


def body(request: Request) -> str | None:
    """The body as text, or None if there is none.

    It is read from the stream, so that our limit applies and not DATA_UPLOAD_MAX_MEMORY_SIZE.
    """
    length = request.headers.get("Content-Length", "")
    promised = int(length) if re.fullmatch("[0-9]{1,20}", length) else 0
    data = b"" if promised > MAX_BODY else request.read(MAX_BODY + 1)
    if max(promised, len(data)) > MAX_BODY:
        raise Refusal(413, "The body is larger than 10 MiB.")
    if not data and not promised:
        if "Transfer-Encoding" in request.headers:  # Under WSGI, Django reads it as empty.
            raise Refusal(411, "Send the body with a Content-Length, not in chunks.")
        return None
    if not re.match(r"application/([\w.-]+\+)?json *(;|$)", request.content_type, re.IGNORECASE):
        raise Refusal(415, "Send JSON, with the header Content-Type: application/json.")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InvalidJob(f"The body must be UTF-8, and byte {error.start} is not.") from None


def jobs(text: str, queue: str, allow: Allow) -> Prepared | list[Prepared]:
    """A job or an array of them, checked and ready to store."""
    if not re.match(r"\s*\[", text):
        fields, args = _fields_and_arguments(text.encode())
        worker = _worker(fields, queue, allow)
        return worker.prepare_named(_arguments(worker, args))
    first = _decode(_first_items, text, _NOT_JOBS)
    items = [item for item in msgspec.structs.astuple(first) if item]
    if not 1 <= len(items) <= MAX_JOBS:
        raise InvalidJob("An array must hold from 1 to 1,000 jobs.")
    prepared = []
    last_fields = None
    for index, item in enumerate(items):
        try:
            fields, args = _fields_and_arguments(item)
            if fields != last_fields:  # Checking options is dear, and most arrays repeat them.
                worker = _worker(fields, queue, allow)
                last_fields = fields
            prepared.append(worker.prepare_named(_arguments(worker, args)))
        except InvalidJob as error:
            field = error.field and f"{index}.{error.field}"
            raise InvalidJob(f"Item {index}: {error}", field) from None
    return prepared


def _fields_and_arguments(job: bytes | msgspec.Raw) -> tuple[Fields, bytes]:
    fields = _fields(job, _NOT_JOBS)
    args = bytes(fields.pop("args", b"null"))
    return fields, args


def _arguments(worker: Worker[..., Any], args: bytes) -> Any:
    if _decode(partial(_exceeds, serialization.MAX_BYTES), args, "args cannot be read", "args"):
        raise InvalidJob(f"The arguments of {worker.name} are larger than 1 MiB.", "args")
    args = b"{}" if args == b"null" else args
    return _decode(worker.arguments.decode_request, args, "args must be an object", "args")


def _fields(data: bytes | msgspec.Raw, rule: str) -> Fields:
    """An object's fields, unless it is so large that decoding it would itself be a burden."""
    if _decode(partial(_exceeds, MAX_JOB_BYTES), data, rule):
        raise InvalidJob("The JSON object is larger than 2 MiB; arguments may take up to 1 MiB.")
    return _decode(_object, data, rule)  # type: ignore[no-any-return]


def _exceeds(limit: int, data: bytes | msgspec.Raw) -> bool:
    """Whether JSON is longer than this even with no spaces, and one byte for each escape."""
    if len(data) <= limit:
        return False
    compact = msgspec.json.format(data, indent=-1).replace(b"\\\\", b"_")
    return len(compact) - compact.count(b"\\") - len("00e9") * compact.count(b"\\u") > limit


def ids(text: str | None) -> tuple[str, ...] | None:
    """The ids of the jobs to act on. None stands for all: there is no body, or an empty object."""
    given = {} if text is None else _fields(text.encode(), "The body must be a JSON object")
    if not given:
        return None
    found = _values(given, ("ids",))
    if not (isinstance(found["ids"], list) and 1 <= len(found["ids"]) <= MAX_JOBS):
        raise InvalidJob("ids must be a list of 1 to 1,000 ids; send no body to retry all.", "ids")
    cleaned = validation.clean(found, {"ids": validation.several(options.identifier)}, "key")
    return tuple(cleaned["ids"])


def from_step(text: str | None) -> str | None:
    """The step to rerun a flow from. None stands for a plain retry, as with no body."""
    given = {} if text is None else _fields(text.encode(), "The body must be a JSON object")
    if not given:
        return None
    name = _values(given, ("from_step",))["from_step"]
    try:
        return str(journal.NAME(name))
    except ValueError as error:
        raise InvalidJob(f"from_step {error}, not {name!r:.100}.", "from_step") from None


def event(text: str) -> dict[str, Any]:
    """The keys that are given. Emitting checks their values."""
    fields = _fields(text.encode(), "The body must be an event's JSON object")
    given = _values(fields, ("name", "value", "id", "scope"))
    if given.get("name") is None:
        raise InvalidJob("An event needs name, the name that flows wait for.", "name")
    return given


def schedule(text: str, allow: Allow) -> tuple[Worker[..., Any], dict[str, Any]]:
    """A worker with its jobs' options, and the schedule's own keys. Storing checks their values."""
    fields = _fields(text.encode(), "The body must be a schedule's JSON object")
    given = _values(fields, (*_KEYS, *_SCHEDULE_KEYS))
    own = {key: given[key] for key in _SCHEDULE_KEYS if key in given}
    own |= validation.clean({key: own.get(key) for key in _SPANS}, _SPANS, "key")
    args = bytes(fields.pop("args", b"null"))
    worker = _worker({key: fields[key] for key in fields.keys() - own}, given.get("queue"), allow)
    return worker, own | {"args": _arguments(worker, args)}


def query(request: Request, checks: dict[str, validation.Check]) -> dict[str, Any]:
    given = {}
    for name, (first, *more) in request.query_params.lists():
        if more:
            raise InvalidJob(f"Give the parameter {name!r:.100} once.", name[:100])
        given[name] = first.strip() or None
    return validation.clean(given, checks, "parameter")


def _worker(fields: Fields, queue: str | None, allow: Allow) -> Worker[..., Any]:
    given = _values(fields, _KEYS)
    name = given.pop("worker", None)
    if not isinstance(name, str):
        raise InvalidJob("A job needs worker, the name of its worker.", "worker")
    allow(name, bool(given.get("meta")))
    if given.get("queue") not in (None, queue):
        raise InvalidJob(f"queue is {given['queue']!r:.100}, but the path says {queue!r}.", "queue")
    given |= validation.clean({key: given.get(key) for key in _FROM_JSON}, _FROM_JSON, "key")
    given["queue"] = queue
    return registry.get(name).using(**given)


def _values(fields: Fields, known: tuple[str, ...]) -> dict[str, Any]:
    for key in fields:
        if key not in known:
            raise InvalidJob(f"Unknown key {key!r:.100}.{validation.hint(key, known)}", key[:100])
    return {
        k: _decode(serialization.loads, raw, f"{k} cannot be read", k) for k, raw in fields.items()
    }


def _decode(decode: Callable[[Any], Any], data: Any, rule: str, field: str | None = None) -> Any:
    try:
        return decode(data)
    except msgspec.DecodeError as error:
        raise InvalidJob(f"{rule}: {error}.", field) from None
    except RecursionError:
        raise InvalidJob(
            f"The JSON is nested more than {serialization.MAX_DEPTH} deep.", field
        ) from None


def _time(text: Any) -> datetime:
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except (AttributeError, ValueError):
        raise ValueError("must be an ISO 8601 time, such as 2030-01-31T09:00:00Z") from None
    if moment.tzinfo is None:
        raise ValueError("must end with an offset, such as Z or +01:00")
    return moment


def _seconds(given: Any) -> float:
    try:
        return validation.duration(given)
    except ValueError:  # Its message offers a timedelta, which JSON does not have.
        raise ValueError("must be a number of seconds, from zero to a hundred years") from None


def _whole(given: Any) -> Any:
    """Some encoders write every number with a fraction, as 5.0."""
    return int(given) if type(given) is float and given.is_integer() else given


def count(text: str) -> int:
    if not re.fullmatch("[1-9][0-9]{0,8}", text):
        raise ValueError("must be a whole number from 1 to 999999999")
    return int(text)


_SPANS: dict[str, validation.Check] = {"every": _seconds, "spread": _seconds}
_FROM_JSON: dict[str, validation.Check] = {
    "priority": _whole,
    "max_attempts": _whole,
    "scheduled_at": _time,
    "expires": lambda given: _time(given) if isinstance(given, str) else _seconds(given),
    "delay": _seconds,
    "timeout": _seconds,
}

LISTING: dict[str, validation.Check] = {
    **dict.fromkeys(["q", "state", "tag", "since", "until"], str),  # The store checks these.
    "worker": options.worker_name,
    "after": options.identifier,
    "before": Position.parse,
    "page": count,
    "perPage": count,
}
