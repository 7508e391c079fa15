"""A task's message as a job's arguments, and back.

Arguments in JSON are stored by name, so that they can be shown, masked, searched and used in keys.
All else goes into one more argument: the headers, the tasks that follow, and a body in any other
format. Secrets may be anywhere in that, so it is encoded, under a name that is always masked.
"""

import inspect
import json
import socket
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from celery.worker.request import Request
from kombu import Message
from kombu.serialization import prepare_accept_content
from kombu.utils import json as kombu_json
from kombu.utils.imports import symbol_by_name

from django_moul.celery import app

SEALED = "celery_signature"
MAX_SHOWN_CHARACTERS = 200
# Any other serializer may be there to encrypt the arguments.
OPEN_FORMATS = ("json", "x-python-serialize", "x-yaml", "x-msgpack")

Arguments = dict[str, Any]
Raw = dict[str, Any]  # A message as kombu gives it to a transport.


def parameters(task: Any) -> list[inspect.Parameter]:
    """The parameters that have names. A task that is not known here has none."""
    return _parameters(task.run) if task else []


@cache
def _parameters(function: Any) -> list[inspect.Parameter]:
    every = inspect.signature(function).parameters.values()
    return [each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def readable(message: Raw) -> Arguments | None:
    """None if the body is not plain JSON."""
    if message["content-type"] != "application/json" or "compression" in message["headers"]:
        return None
    args, kwargs, links = json.loads(message["body"])
    if SEALED in kwargs:
        return None
    labels = _labels(message, args, kwargs)
    # The links stay text, so that only the task's own serializer turns anything into objects.
    sealed = _seal(message | {"body": None, "labels": labels, "links": json.dumps(links)})
    return {**dict(zip(labels, args, strict=True)), **kwargs, **sealed}


def opaque(message: Raw) -> Arguments:
    """For any body. Its simplest arguments are copied out, for people and keys to read."""
    body = message["body"]
    data = body.encode() if isinstance(body, str) else body
    sealed = _seal(message | {"body": b64encode(data).decode()})
    if message["content-type"].removeprefix("application/") not in OPEN_FORMATS:
        return sealed
    args, kwargs, _ = _kombu_message(message).decode()
    named = dict(zip(_labels(message, args, kwargs), args, strict=True)) | kwargs
    return {name: value for name, value in named.items() if _is_simple(name, value)} | sealed


def _is_simple(name: str, value: object) -> bool:
    if type(value) is str:
        return name != "*" and len(value) <= MAX_SHOWN_CHARACTERS and value.isprintable()
    return name != "*" and type(value) in (int, bool)


def _labels(message: Raw, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """A name for each positional argument: its parameter's, or else one such as "*2"."""
    known = parameters(app.get().tasks.get(message["headers"]["task"]))
    names = dict(enumerate(each.name for each in known if each.kind is not each.KEYWORD_ONLY))
    free = {index: name for index, name in names.items() if name not in kwargs}
    return [free.get(index, f"*{index}") for index in range(len(args))]


def _seal(message: Raw) -> Arguments:
    return {SEALED: b64encode(kombu_json.dumps(message).encode()).decode()}


def unseal(arguments: Arguments) -> Raw:
    """The message, but for a body that was stored by name."""
    return dict(kombu_json.loads(b64decode(arguments[SEALED])))


def redelivered(arguments: Arguments) -> Arguments:
    message = unseal(arguments)
    message["properties"]["delivery_info"]["redelivered"] = True
    return arguments | _seal(message)


def request(arguments: Arguments, **callbacks: Any) -> Request:
    """What a Celery worker makes of the message when it arrives."""
    celery_app = app.get()
    raw = unseal(arguments)
    if raw["body"] is None:
        kwargs = {name: value for name, value in arguments.items() if name != SEALED}
        args = [kwargs.pop(label) for label in raw["labels"]]
        raw["body"] = json.dumps([args, kwargs, json.loads(raw["links"])])
    else:
        raw["body"] = b64decode(raw["body"])
    message = _kombu_message(raw, prepare_accept_content(celery_app.conf.accept_content))
    task = celery_app.tasks[raw["headers"]["task"]]
    made = symbol_by_name(task.Request)(
        message,
        app=celery_app,
        task=task,
        hostname=hostname(),
        body=message.payload,
        decoded=True,
        **callbacks,
    )
    made.expires = None  # The job's own expiry has been checked, and retrying a job lifts it.
    return made


def _kombu_message(raw: Raw, accept: set[str] | None = None) -> Message:
    return Message(
        body=raw["body"],
        content_type=raw["content-type"],
        content_encoding=raw["content-encoding"],
        headers=raw["headers"],
        properties=raw["properties"],
        delivery_info=raw["properties"]["delivery_info"],
        accept=accept if accept is not None else {raw["content-type"]},
    )


@cache
def hostname() -> str:
    return f"celery@{socket.gethostname()}"
