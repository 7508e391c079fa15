"""The backend that a site names in its settings. It stores each message and enqueues a job."""

import copy
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple

from django.core.mail import EmailMessage
from django.core.mail.backends import console, filebased, locmem, smtp
from django.core.mail.backends.base import BaseEmailBackend
from django.db import InterfaceError, OperationalError, connections

from django_moul.core import callbacks
from django_moul.db import database
from django_moul.jobs import after_default
from django_moul.jobs.enqueue import drain_if_eager, enqueue_within
from django_moul.jobs.insert import Prepared
from django_moul.jobs.layers import is_on_event_loop, traced
from django_moul.mail import delivery, storage

SHOWN_RECIPIENTS = 10  # In the job's arguments.
# These send what `message()` renders. A backend for an HTTP API reads the attributes instead.
RENDERING_BACKENDS = tuple(each.EmailBackend for each in (smtp, console, filebased, locmem))


class Outgoing(NamedTuple):
    job_id: str
    job: Prepared
    data: bytes


class EmailBackend(BaseEmailBackend):
    """Mail commits, or rolls back, with the caller's transaction. Options are passed on."""

    enqueues_mail = True

    def __init__(
        self, fail_silently: bool = False, *, alias: str | None = None, **options: Any
    ) -> None:
        super().__init__()
        self.alias = alias
        self.fail_silently = fail_silently
        # The worker reads the settings itself, so that their passwords are not stored.
        configured = delivery.configured_options(alias)
        self.options = {
            name: value
            for name, value in options.items()
            if value is not None and value != configured.get(name) and not name.startswith("_")
        }

    def send_messages(self, email_messages: Sequence[EmailMessage]) -> int:
        """Returns how many were enqueued."""
        if callbacks.ABOUT.get() == delivery.send.name:
            # A mail about a failed mail would fail too, and be reported by another, without end.
            return 0
        addressed = [each for each in email_messages if each.recipients()]
        if not addressed:
            return 0
        if not is_on_event_loop():
            return self._enqueue(addressed)
        # Django's own backends may be called from async code, where the ORM may not.
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(copy_context().run, self._enqueue, addressed).result()
            finally:
                thread.submit(connections.close_all)

    def _enqueue(self, messages: list[EmailMessage]) -> int:
        outgoing = [self._prepare(each) for each in messages]
        try:
            store_or_send = partial(self._store_or_send, outgoing)
            return after_default.write(store_or_send, foresee=lambda: len(outgoing))
        except Exception:
            if not self.fail_silently:
                raise
            return 0

    def _prepare(self, message: EmailMessage) -> Outgoing:
        mail = storage.Mail(message, self.options)
        real_class = delivery.real_class(self.alias, self.options)
        if real_class in RENDERING_BACKENDS:
            mail.message = _with_id_and_date(mail)
        elif issubclass(real_class, RENDERING_BACKENDS):
            with suppress(Exception):  # The site's own backend may mend a bad message, or drop it.
                mail.message = _with_id_and_date(mail)
        job_id = f"mail_{uuid.uuid4().hex}"
        shown = [str(address) for address in message.recipients()[:SHOWN_RECIPIENTS]]
        job = delivery.send.using(id=job_id).prepare(shown, self.alias)
        return Outgoing(job_id, job, storage.encode(mail))

    def _store_or_send(self, outgoing: list[Outgoing]) -> int:
        try:
            _store(outgoing)
        except (OperationalError, InterfaceError):
            if database().connection.in_atomic_block:  # What the mail tells of will be rolled back.
                raise
            # Django's error reports are needed most when the database is down.
            messages = [storage.decode(each.data).message for each in outgoing]
            return delivery.real_backend(self.alias, self.options).send_messages(messages)
        drain_if_eager([each.job_id for each in outgoing])
        return len(outgoing)


def _with_id_and_date(mail: storage.Mail) -> EmailMessage:
    """A copy of the message, to which each attempt will give the same Message-ID and Date.

    Rendering it now also raises in the caller, as the real backend would, for a bad header.
    """
    # What is rendered is a copy too, since a subclass may change a message as it renders it.
    rendered = storage.decode(storage.encode(mail)).message.message()
    message = copy.copy(mail.message)
    given = {name.lower() for name in message.extra_headers}
    missing = [name for name in ("Date", "Message-ID") if name.lower() not in given]
    fixed = {name: str(rendered[name]) for name in missing if name in rendered}
    message.extra_headers = {**fixed, **message.extra_headers}
    return message


def _store(outgoing: list[Outgoing]) -> None:
    db = database()
    template = outgoing[0].job.template
    with traced(template.worker, template.queue) as sending, db.transaction():
        sending.ids = enqueue_within(db, [sending.with_trace(each.job) for each in outgoing])
        for each in outgoing:
            storage.save(each.job_id, each.data)
