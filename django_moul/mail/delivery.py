"""The job that hands a stored mail to the site's real backend."""

import smtplib
from contextlib import suppress
from itertools import count
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.mail.backends.base import BaseEmailBackend
from django.core.mail.backends.smtp import EmailBackend as SMTPBackend
from django.utils.module_loading import import_string

from django_moul import conf, models
from django_moul.exceptions import Discard
from django_moul.jobs.context import current_job
from django_moul.jobs.worker import default_backoff, worker
from django_moul.mail import smtp, storage

# Django's default is to wait for a silent server for ever.
SMTP_TIMEOUT_SECONDS = 60
# For a backend that hangs in some other way.
JOB_TIMEOUT_SECONDS = 2 * smtp.ACCEPT_TIMEOUT_SECONDS
# Like a mail server, we try at least once an hour, for five days.
LONGEST_BACKOFF_SECONDS = 3600
MAX_ATTEMPTS = 135


@worker(
    name="django_moul.mail.send",
    timeout=JOB_TIMEOUT_SECONDS,
    max_attempts=MAX_ATTEMPTS,
    backoff=lambda attempt: min(default_backoff(attempt), LONGEST_BACKOFF_SECONDS),
    retry_on=Exception,  # One in MOUL["DEFAULTS"] would have mail discarded in an outage.
)
def send(to: list[str], mailer: str | None = None) -> None:
    """Send this job's mail. `to` only lets people find the job; `mailer` is an alias in MAILERS.

    A server may accept a mail for some recipients and refuse the others. Each delivery is a step
    that returns those others, so that a retry sends nobody a second copy.
    """
    job = current_job()
    remaining = None
    for number in count(1):
        remaining = job.step(f"delivery {number}", _deliver, mailer, remaining)
        if not remaining:
            break
    models.MailPiece.drop(job.id)


def _deliver(mailer: str | None, only: list[str] | None) -> list[str]:
    data = storage.load(current_job().id)
    if not data:
        raise Discard("The message is gone: it is dropped a week after its job is discarded.")
    mail = storage.decode(data)
    backend = real_backend(mailer, mail.options)
    try:
        with mail.in_senders_locale():
            backend.open()
            connection = getattr(backend, "connection", None)
            if isinstance(connection, smtplib.SMTP):
                return smtp.send(backend, connection, mail.message, only)
            # A backend that sends nothing and raises nothing has chosen to, so it is not retried.
            backend.send_messages([mail.message])
            return []
    finally:
        with suppress(Exception):  # A failed goodbye must not have an accepted mail sent again.
            backend.close()


def configured_options(mailer: str | None) -> dict[str, Any]:
    if mailer is None:
        return {}
    mailers = getattr(settings, "MAILERS", {})
    if mailer not in mailers:
        raise ImproperlyConfigured(f"MAILERS no longer has {mailer!r}, which this mail is for.")
    return dict(mailers[mailer].get("OPTIONS", {}))


def real_class(mailer: str | None, given: dict[str, Any]) -> type[BaseEmailBackend]:
    path = (configured_options(mailer) | given).get("backend", conf.settings().mail_backend)
    found: type[BaseEmailBackend] = import_string(path)
    if getattr(found, "enqueues_mail", False):
        raise ImproperlyConfigured(f"{path} only enqueues mail. Name a backend that sends it.")
    return found


def real_backend(mailer: str | None, given: dict[str, Any]) -> BaseEmailBackend:
    options = configured_options(mailer) | given
    options.pop("backend", None)
    options.pop("fail_silently", None)
    if mailer is not None:
        options["alias"] = mailer
    backend = real_class(mailer, given)(**options)
    backend.fail_silently = False  # A failure that we cannot see is never retried.
    if isinstance(backend, SMTPBackend) and backend.timeout is None:
        backend.timeout = SMTP_TIMEOUT_SECONDS
    return backend
