"""The backend that a site names in its settings. It stores each message and enqueues a job."""

import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple

from django.core.mail import EmailMessage
from django.core.mail.backends.base import BaseEmailBackend
from django.db import InterfaceError, OperationalError, connections, transaction

from django_moul import reporting
from django_moul.jobs import after_default
from django_moul.jobs.enqueue import enqueue_one
from django_moul.jobs.unfinished import is_on_event_loop
from django_moul.mail import delivery, message
from django_moul.store import mail as store
from django_moul.store.databases import database
from django_moul.store.insert import Prepared

SHOWN_RECIPIENTS = 10  # In the job's arguments.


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
        if reporting.WORKER.get() == delivery.send.name:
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
            store_or_send = partial(self._store_or_send, outgoing, messages)
            return after_default.write(store_or_send, foresee=lambda: len(outgoing))
        except Exception:
            if not self.fail_silently:
                raise
            return 0

    def _prepare(self, email_message: EmailMessage) -> Outgoing:
        data = message.encode(email_message, self.options)
        job_id = f"mail_{uuid.uuid4().hex}"
        shown = [str(address) for address in email_message.recipients()[:SHOWN_RECIPIENTS]]
        return Outgoing(job_id, delivery.send.using(id=job_id).prepare(shown, self.alias), data)

    def _store_or_send(self, outgoing: list[Outgoing], messages: list[EmailMessage]) -> int:
        try:
            _store(outgoing)
        except (OperationalError, InterfaceError):
            if database().connection.in_atomic_block:  # What the mail tells of will be rolled back.
                raise
            # Django's error reports are needed most when the database is down.
            return delivery.real_backend(self.alias, self.options).send_messages(messages)
        return len(outgoing)


def _store(outgoing: list[Outgoing]) -> None:
    with transaction.atomic(database().connection.alias):
        for job_id, job, data in outgoing:
            store.save(job_id, data)  # First, because under MOUL["EAGER"] the job runs at once.
            enqueue_one(job)
