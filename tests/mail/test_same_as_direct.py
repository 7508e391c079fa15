"""The oracle for queued mail is the same message, given to the real backend in the caller."""

import os
import random
import re
import threading
from datetime import date, datetime
from decimal import Decimal
from email.message import MIMEPart
from email.mime.application import MIMEApplication
from email.mime.text import MIMEText
from uuid import UUID

import django
import pytest
from anymail.exceptions import AnymailCancelSend
from anymail.message import AnymailMessage
from anymail.signals import pre_send
from django.core.mail import EmailMessage, EmailMultiAlternatives
from django.core.mail.backends import smtp as django_smtp
from django.utils import timezone, translation
from django.utils.module_loading import import_string
from django.utils.safestring import mark_safe
from django.utils.text import format_lazy

from django_moul.mail import EmailBackend
from django_moul.models import Job
from django_moul.testing import drain
from tests.mail.api import MAILGUN
from tests.mail.conftest import BACKEND

pytestmark = [
    pytest.mark.oracle,
    pytest.mark.django_db,
    pytest.mark.filterwarnings("ignore:MIMEBase attachments are deprecated"),
]

CASES = int(os.environ.get("ORACLE_CASES", 30))
SMTP = "django.core.mail.backends.smtp.EmailBackend"

LAZY = translation.gettext_lazy("Password reset")
TEXTS = ["Hello", "Grüße 😀", "x" * 1200, LAZY, format_lazy("{}!", LAZY), mark_safe("<b>Hi</b>")]
BODIES = [*TEXTS, "", "one\n.\nFrom two\r\nthree\rfour \n"]
ADDRESSES = [
    "ann@example.com",
    "Zoë <zoe@example.com>",
    '"B, C" <b@example.com>',
    "d@münchen.example",
]
CONTENTS = [b"plain", b"a\r\nb\nc\r", b"\0\xff\xfe", "Grüße".encode("latin-1"), bytes(range(256))]
HEADERS = {
    "Message-ID": "<given@example.com>",
    "date": "Thu, 01 Jan 2026 09:00:00 +0100",
    "From": "Other <other@example.com>",
    "List-Unsubscribe": "<https://example.com/stop>",
    "X-Reason": LAZY,
    "X-Injected": "one\nBcc: eve@example.com",
}
ANYMAIL_ATTRIBUTES = {
    "tags": [["welcome", LAZY], ("one",)],
    "metadata": [{"total": Decimal("9.90"), "order": UUID(int=7), "at": datetime(2026, 1, 31, 9)}],
    "merge_data": [{}, {"ann@example.com": {"name": LAZY, "number": 2**70}}],
    "merge_global_data": [{"shop": "Tea", 1: (2, 3)}],
    "send_at": [datetime(2030, 1, 31, 9), date(2030, 1, 31), 1_900_000_000],
    "esp_extra": [{"o:testmode": True, "v:price": 1 + 2j}],
    "track_opens": [True, False],
}


class Campaign(EmailMultiAlternatives):
    """It has a signature of its own, and attributes that are not in the instance."""

    content_subtype = "html"
    track_clicks = True

    def __init__(self, *args, cc, bcc, reply_to, headers):
        super().__init__(*args, cc=cc, bcc=bcc, reply_to=reply_to, headers=headers)
        self.request = threading.Lock()  # Like a request, it cannot be pickled.

    @property
    def merge_metadata(self):
        return {address: {"campaign": "spring"} for address in map(str, self.to)}

    def recipients(self):
        return [*super().recipients(), "archive@example.com"]

    def message(self, **kwargs):
        self.attach("terms.txt", translation.gettext("July"), "text/plain")
        return super().message(**kwargs)


def rewrite(message):
    """What staging sites do. Returns whether to send the message at all."""
    if "Hello" in str(message.subject):
        return False
    message.subject = f"[{translation.gettext('July')}] {message.subject}"
    message.extra_headers["X-Was-For"] = str(len(message.to))
    message.to, message.cc, message.bcc = ["staging@example.com"], [], []
    return True


class StagingBackend(django_smtp.EmailBackend):
    def send_messages(self, messages):
        return super().send_messages([each for each in messages if rewrite(each)])


def rewrite_or_cancel(message, **kwargs):
    if not rewrite(message):
        raise AnymailCancelSend


def generate(seed):
    rng = random.Random(seed)

    def some(values, most):
        return rng.sample(list(values), rng.randint(0, most))

    kind = rng.choice([EmailMessage, EmailMultiAlternatives, AnymailMessage, Campaign])
    message = kind(
        rng.choice(TEXTS),
        rng.choice(BODIES),
        rng.choice([None, "Tea <shop@example.com>"]),
        rng.sample(ADDRESSES, rng.randint(1, 3)),
        cc=some(["cc@example.com"], 1),
        bcc=some(["hidden@example.com"], 1),
        reply_to=some(ADDRESSES, 2),
        headers={name: HEADERS[name] for name in some(HEADERS, 2)},
    )
    if kind is not EmailMessage and rng.random() < 0.5:
        message.attach_alternative(str(rng.choice(BODIES)), "text/html")
    for _ in range(rng.randint(0, 3)):
        message.attachments.append(attachment(rng))
    for name in some(ANYMAIL_ATTRIBUTES, 4):
        setattr(message, name, rng.choice(ANYMAIL_ATTRIBUTES[name]))
    return message


def attachment(rng):
    content = rng.choice(CONTENTS)
    if django.VERSION >= (6, 0):
        part = MIMEPart()
        part.set_content(content, "image", "png", cid="<logo>", disposition="inline")
    else:
        part = MIMEApplication(content)
    old_part = MIMEText("Grüße\r\n", "calendar", "latin-1")
    old_part.add_header("Content-Disposition", "attachment", filename="meeting.ics")
    forwarded = EmailMessage("Forwarded", "Grüße", headers={"Date": HEADERS["date"]})
    forwarded.extra_headers["Message-ID"] = "<forwarded@example.com>"
    return rng.choice(
        [
            part,
            old_part,
            ("données.bin", content, "application/octet-stream"),
            ("view.bin", memoryview(content), "application/octet-stream"),
            ("table.csv", content, "text/csv"),
            ("note.txt", "Grüße\r\n", "text/plain"),
            ("forwarded.eml", forwarded, "message/rfc822"),
        ]
    )


def without_chance(content):
    """Leave out what differs between two sendings: boundaries, new ids, and the time of day."""
    content = re.sub(rb"={15}\d+==", b"BOUNDARY", content)
    content = re.sub(rb"<\d+\.\d+\.\d+@", b"<ID@", content)
    return re.sub(rb"Date: \w+, \d+ \w+ \d+ [\d:]+", b"Date:", content)


def compare(settings, path, options, take_received):
    settings.MAILERS = {"default": {"BACKEND": BACKEND, "OPTIONS": options | {"backend": path}}}

    def send(backend, seed):
        """Returns whether the caller got an error."""
        language, zone = random.Random(seed).choice([("de", "Asia/Tokyo"), ("fr", "UTC")])
        with translation.override(language), timezone.override(zone):
            message = generate(seed)
            try:
                backend.send_messages([message])
            except Exception:
                return True
            return False

    delivered = 0
    for seed in range(CASES):
        fails_directly = send(import_string(path)(alias="default", **options), seed)
        expected = take_received()
        is_refused = send(EmailBackend(alias="default"), seed)
        assert not take_received()
        drain(raise_errors=False)
        assert take_received() == expected, f"seed {seed}"
        failed = list(Job.objects.exclude(state="completed").values_list("error", flat=True))
        assert (is_refused or bool(failed)) == fails_directly, f"seed {seed}: {failed}"
        Job.objects.all().delete()
        delivered += len(expected)
    assert delivered > CASES / 3


@pytest.mark.parametrize("path", [SMTP, f"{__name__}.StagingBackend"], ids=["plain", "staging"])
def test_an_smtp_server_receives_the_same(smtp, settings, path):
    def take_received():
        envelopes, smtp.envelopes = smtp.envelopes, []
        return [(each.mail_from, each.rcpt_tos, without_chance(each.content)) for each in envelopes]

    compare(settings, path, {"host": "127.0.0.1", "port": smtp.port}, take_received)


@pytest.mark.parametrize("is_staging", [False, True], ids=["plain", "staging"])
def test_an_http_api_receives_the_same(api, settings, request, is_staging):
    def take_received():
        received, api.received = api.received, []
        return received

    if is_staging:
        pre_send.connect(rewrite_or_cancel)
        request.addfinalizer(lambda: pre_send.disconnect(rewrite_or_cancel))
    compare(settings, MAILGUN, api.options, take_received)
