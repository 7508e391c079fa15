"""The job that hands a stored mail to the site's real backend."""

import smtplib
from contextlib import suppress
from itertools import count
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.mail import EmailMessage
from django.core.mail.backends.base import BaseEmailBackend
from django.core.mail.backends.smtp import EmailBackend as SMTPBackend
from django.utils.module_loading import import_string

from django_moul import conf, models
from django_moul.exceptions import Discard
from django_moul.jobs.context import current_job
from django_moul.jobs.worker import default_backoff, worker
from django_moul.mail import storage

# Django's default is to wait for a silent server for ever.
SMTP_TIMEOUT_SECONDS = 60
# RFC 5321 gives a server this long to accept a message. Giving up sooner would send a second copy.
ACCEPT_TIMEOUT_SECONDS = 600
# For a backend that hangs in some other way.
JOB_TIMEOUT_SECONDS = 2 * ACCEPT_TIMEOUT_SECONDS
# Like a mail server, we try at least once an hour, for five days.
LONGEST_BACKOFF_SECONDS = 3600
MAX_ATTEMPTS = 135

TRY_LATER = 451
FIRST_PERMANENT = 500  # Replies from here on are refusals for good, but for the two below.
LOGIN_REQUIRED = 530  # The fault is in the settings, and not in the mail.
TOO_MANY_RECIPIENTS = 552  # RFC 5321 has this read as temporary, when it answers a recipient.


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
                return _send_by_smtp(backend, connection, mail.message, only)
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


def _send_by_smtp(
    backend: BaseEmailBackend,
    connection: smtplib.SMTP,
    message: EmailMessage,
    only: list[str] | None,
) -> list[str]:
    """Send to all recipients or `only` some. Returns those refused while others were accepted.

    Unlike other backends, an SMTP server says who was refused, and whether for good.
    """
    refused = _watch_recipients(connection, only)
    _wait_long_for_acceptance(connection)
    try:
        backend.send_messages([message])
    except smtplib.SMTPRecipientsRefused as error:
        replies = error.recipients
        if all(_is_permanent(code) and code != TOO_MANY_RECIPIENTS for code, _ in replies.values()):
            reasons = [f"{address}: {_reply(*reply)}" for address, reply in replies.items()]
            raise Discard(f"The mail server refused {'; '.join(reasons)}") from error
        raise
    except (smtplib.SMTPSenderRefused, smtplib.SMTPDataError) as error:
        if _is_permanent(error.smtp_code):
            reason = _reply(error.smtp_code, error.smtp_error)
            raise Discard(f"The mail server refused the mail: {reason}") from error
        raise
    except ValueError as error:  # An address that no later attempt could send to.
        raise Discard(str(error)) from error
    return refused


def _watch_recipients(connection: Any, only: list[str] | None) -> list[str]:
    """Returns a list that fills with those who are refused, which Django does not tell us.

    Recipients are left out here and not in the message, since the backend may yet rewrite that.
    """
    accepted: set[str] = set()
    refused: list[str] = []
    sendmail = connection.sendmail

    def send_to_remaining(from_addr: str, to_addrs: Any, *args: Any, **kwargs: Any) -> Any:
        listed = [to_addrs] if isinstance(to_addrs, str) else to_addrs
        remaining = [address for address in listed if only is None or address in only]
        if not remaining:
            return {}
        try:
            replies = sendmail(from_addr, remaining, *args, **kwargs)
        except OSError as error:
            if not accepted or not accepted.isdisjoint(remaining):
                raise
            # The backend has already sent to others, who would get a copy at every retry.
            # The next delivery is for these recipients alone, and raises if they fail again.
            replies = dict.fromkeys(remaining, (TRY_LATER, str(error).encode()))
        accepted.update(address for address in remaining if address not in replies)
        refused.extend(replies)
        return replies

    connection.sendmail = send_to_remaining
    return refused


def _wait_long_for_acceptance(connection: Any) -> None:
    data = connection.data

    def patient_data(content: bytes) -> Any:
        usual = connection.sock.gettimeout()
        connection.sock.settimeout(usual and max(usual, ACCEPT_TIMEOUT_SECONDS))
        reply = data(content)
        connection.sock.settimeout(usual)
        return reply

    connection.data = patient_data


def _is_permanent(code: int) -> bool:
    return code >= FIRST_PERMANENT and code != LOGIN_REQUIRED


def _reply(code: int, words: bytes | str) -> str:
    return f"{code} {words.decode(errors='replace') if isinstance(words, bytes) else words}"
