"""Storing a message, so that the real backend later gets the very object that the site made.

It is pickled, since nothing else keeps its class and whatever was set on it. Loading a pickle can
run code, so each is signed with the site's key, and is never loaded unless the signature holds.
The pickle names nothing of ours, so our files can move while mail is queued.
"""

import copy
import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from functools import partial
from typing import Any, NoReturn

from django.conf import settings
from django.core.mail import EmailMessage
from django.utils import timezone, translation
from django.utils.crypto import constant_time_compare, salted_hmac
from django.utils.functional import Promise, SimpleLazyObject

from django_moul import models
from django_moul.exceptions import InvalidJob
from django_moul.mail import old_format

MAX_BYTES = 32 * 2**20
# A quarter of MySQL's smallest usual packet, even when escaping has doubled it.
PIECE_BYTES = 2**19
SIGNED = b"signed"


@dataclass(repr=False)  # Error reports show the values of variables.
class Mail:
    message: EmailMessage
    options: dict[str, Any]  # What the caller gave the backend, beyond what the settings say.
    language: str | None = field(default_factory=translation.get_language)
    zone: tzinfo = field(default_factory=timezone.get_current_timezone)

    @contextmanager
    def in_senders_locale(self) -> Iterator[None]:
        """A message's class or its backend may translate text, or read a time that has no zone."""
        with translation.override(self.language), timezone.override(self.zone):
            yield


def encode(mail: Mail) -> bytes:
    """An attribute that cannot be pickled is left out. Most often it is a request, already used."""
    message = copy.copy(mail.message)
    attributes = vars(message)
    for name in attributes.keys() & {"connection", "_connection"}:  # That is our own backend.
        attributes[name] = None
    left_out = {name: fault for name, value in attributes.items() if (fault := _fault(value))}
    for name in left_out:
        del attributes[name]
    try:
        pickled = _pickle((vars(replace(mail, message=message)), left_out))
        pickle.loads(pickled)
    except Exception as error:
        raise InvalidJob(f"The mail's class or options cannot be pickled: {error}") from error
    if len(pickled) > MAX_BYTES:
        raise InvalidJob(
            f"The mail comes to {len(pickled):,} bytes, and the limit is {MAX_BYTES:,}. "
            "Send a link to its files instead."
        )
    return b":".join([SIGNED, _signature(pickled, settings.SECRET_KEY), pickled])


def decode(data: bytes) -> Mail:
    if not data.startswith(SIGNED):
        return Mail(*old_format.decode(data))
    _, signature, pickled = data.split(b":", 2)
    keys = [settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS]
    if not any(constant_time_compare(signature, _signature(pickled, key)) for key in keys):
        raise RuntimeError(
            "The mail is not signed with this worker's SECRET_KEY. "
            "Add the key of the process that sent it to SECRET_KEY_FALLBACKS."
        )
    try:
        fields, left_out = pickle.loads(pickled)
    except Exception as error:
        raise RuntimeError(f"The mail holds a class that cannot be loaded: {error}") from error
    mail = Mail(**fields)
    # Whatever uses an attribute that was left out must fail, and not send a different mail.
    for name, fault in left_out.items():
        vars(mail.message)[name] = SimpleLazyObject(partial(_refuse, name, fault))
    return mail


def save(job_id: str, data: bytes) -> None:
    for number, offset in enumerate(range(0, len(data), PIECE_BYTES)):
        piece = data[offset : offset + PIECE_BYTES]
        models.MailPiece.objects.create(job_id=job_id, number=number, data=piece)


def load(job_id: str) -> bytes:
    """Empty if the message has been dropped."""
    pieces = models.MailPiece.objects.filter(job_id=job_id).order_by("number")
    return b"".join(pieces.values_list("data", flat=True))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Lazy text may depend on the request that is being served, as a URL does.
        if issubclass(type(value), Promise):
            return str, (str(value),)
        if type(value) is memoryview:  # Some drivers return one for a BinaryField.
            return memoryview, (bytes(value),)
        return NotImplemented


def _pickle(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(value)
    return file.getvalue()


def _fault(value: object) -> str | None:
    try:
        pickle.loads(_pickle(value))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _refuse(name: str, fault: str) -> NoReturn:
    raise InvalidJob(f"The mail needs its attribute {name!r}, which cannot be pickled. {fault}")


def _signature(pickled: bytes, key: str | bytes) -> bytes:
    return salted_hmac("django_moul.mail", pickled, key, algorithm="sha256").hexdigest().encode()
