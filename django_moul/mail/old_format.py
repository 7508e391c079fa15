"""Reading mail that 0.2.0 queued. It stored a message's rendered bytes and its plain attributes."""

import copy
import email
import email.message
import email.policy
import re
from email.mime.base import MIMEBase
from typing import Any

import django
import msgspec
from django.core.mail import EmailMessage, EmailMultiAlternatives


class _Attachment(msgspec.Struct):
    filename: Any
    content: Any  # Text or bytes.
    mimetype: str | None  # None if the content is a whole MIME part, with its own headers.


class _Stored(msgspec.Struct):
    rendered: bytes
    recipients: list[str]
    attachments: list[_Attachment]
    attributes: dict[str, Any]
    options: dict[str, Any]

    def __repr__(self) -> str:
        return "<Mail>"  # Error reports show the values of variables.


def decode(data: bytes) -> tuple[EmailMessage, dict[str, Any]]:
    """The message, and the options for its backend."""
    stored = msgspec.msgpack.decode(data, type=_Stored)
    return _Message(stored), stored.options


class _Message(EmailMultiAlternatives):
    """Only the stored bytes have what its own class did, so it uses them until it is changed."""

    def __init__(self, stored: _Stored) -> None:
        super().__init__()
        attributes = dict(stored.attributes)
        for content, mimetype in attributes.pop("alternatives", []):
            self.attach_alternative(content, mimetype)
        vars(self).update(attributes)
        for each in stored.attachments:
            if each.mimetype:
                self.attach(each.filename, each.content, each.mimetype)
            else:
                self.attachments.append(_part(each.content))
        self._stored = stored
        self._original = copy.deepcopy(self._outline())

    def _outline(self) -> list[object]:
        addresses = [self.from_email, self.to, self.cc, self.bcc, self.reply_to]
        content = [self.subject, self.body, self.alternatives, len(self.attachments)]
        return [addresses, content, self.extra_headers]

    def recipients(self) -> list[str]:
        if self._outline() != self._original:
            return super().recipients()
        return self._stored.recipients

    def message(self, **kwargs: Any) -> Any:
        if self._outline() != self._original:
            return super().message(**kwargs)
        policy = kwargs.get("policy", email.policy.default)
        parsed: Any = email.message_from_bytes(self._stored.rendered, _Rendered, policy=policy)
        parsed.source = self._stored.rendered
        return parsed


def _part(content: bytes) -> Any:
    if django.VERSION >= (6, 0):
        return email.message_from_bytes(content, policy=email.policy.default)
    part = MIMEBase("application", "octet-stream")  # Django 5.2 attaches no other class.
    vars(part).update(vars(email.message_from_bytes(content)))
    return part


class _Rendered(email.message.EmailMessage):
    """Writes out the bytes that it was parsed from, which parsing and generating might alter."""

    source: bytes | None = None  # Only the outermost part has it.

    def as_bytes(self, unixfrom: bool = False, policy: Any = None, linesep: str = "") -> bytes:
        """Django 5.2 names the line ending with `linesep`, and later versions with a policy."""
        if self.source is None:
            return super().as_bytes(unixfrom, policy)
        ending = linesep or (policy or self.policy).linesep
        return re.sub(rb"\r?\n", ending.encode(), self.source)
