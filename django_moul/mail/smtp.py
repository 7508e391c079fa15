"""Sending through an SMTP backend, whose server says who was refused and whether for good."""

import smtplib
from typing import Any

from django.core.mail import EmailMessage
from django.core.mail.backends.base import BaseEmailBackend

from django_moul.exceptions import Discard

# RFC 5321 gives a server this long to accept a message. Giving up sooner would send a second copy.
ACCEPT_TIMEOUT_SECONDS = 600

TRY_LATER = 451
FIRST_PERMANENT = 500  # Replies from here on are refusals for good, but for the two below.
LOGIN_REQUIRED = 530  # The fault is in the settings, and not in the mail.
TOO_MANY_RECIPIENTS = 552  # RFC 5321 has this read as temporary, when it answers a recipient.


def send(
    backend: BaseEmailBackend,
    connection: smtplib.SMTP,
    message: EmailMessage,
    only: list[str] | None,
) -> list[str]:
    """Send to all recipients or `only` some. Returns those refused while others were accepted."""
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
