import asyncio
import logging
import random
import threading
from contextlib import suppress
from datetime import timedelta
from email.message import MIMEPart
from email.mime.image import MIMEImage

import django
import pytest
from django.core import checks, mail
from django.core.mail.backends.base import BaseEmailBackend
from django.core.mail.backends.smtp import EmailBackend as SMTPBackend
from django.db import connection, transaction
from django.utils import timezone, translation
from django.utils.log import AdminEmailHandler
from django.utils.safestring import mark_safe

from django_moul import InvalidJob, signals
from django_moul.mail import EmailBackend, delivery
from django_moul.models import Job, MailPiece
from django_moul.testing import drain
from tests.events import reaches, until
from tests.internals import prune
from tests.mail.api import MAILGUN
from tests.mail.conftest import BACKEND, mail_settings

pytestmark = pytest.mark.django_db

SECRET = "reset-link-8c1f"
LOCMEM = "django.core.mail.backends.locmem.EmailBackend"


def send(*to):
    assert mail.send_mail(SECRET, SECRET, "shop@example.com", to or ["ann@example.com"]) == 1


def attempt():
    """Run the one mail job now, whether or not it is due."""
    Job.objects.get().retry()
    drain(raise_errors=False)
    return Job.objects.get()


def inline_image(content):
    if django.VERSION >= (6, 0):
        image = MIMEPart()
        image.set_content(content, "image", "png")
    else:
        image = MIMEImage(content, "png")
    image["Content-ID"] = "<logo>"
    return image


def rich_message(attachment):
    with translation.override("de"):
        message = mail.EmailMultiAlternatives(
            translation.gettext_lazy("Password reset"),
            mark_safe("Grüße\n.\nAnn"),
            "Tea <shop@example.com>",
            ["Zoë <zoe@example.com>"],
            cc=["cc@example.com"],
            bcc=["hidden@example.com"],
            reply_to=["help@example.com"],
            headers={"List-Unsubscribe": "<https://example.com/stop>"},
        )
        message.attach_alternative("<p>Grüße</p>", "text/html")
        message.attach("données.bin", attachment, "application/octet-stream")
        message.attach(inline_image(b"\x89PNG\r\n"))
        message.tags = ["welcome"]
        message.request = threading.Lock()  # Like a request, it cannot be pickled.
        assert message.send() == 1


@pytest.mark.parametrize(
    "size", [1_200_000, pytest.param(25 * 2**20 - 1000, marks=pytest.mark.slow)]
)
def test_a_message_arrives_intact_and_is_then_dropped(smtp, size):
    attachment = random.Random(0).randbytes(size)
    rich_message(attachment)
    assert not smtp.envelopes
    drain()
    [received] = smtp.messages
    assert smtp.recipients == [["zoe@example.com", "cc@example.com", "hidden@example.com"]]
    assert received["Subject"] == "Passwort zurücksetzen"
    assert received["To"] == "Zoë <zoe@example.com>"
    assert received["Reply-To"] == "help@example.com"
    assert received["List-Unsubscribe"] == "<https://example.com/stop>"
    assert received.get_body(["plain"]).get_content().splitlines() == ["Grüße", ".", "Ann"]
    assert received.get_body(["html"]).get_content().strip() == "<p>Grüße</p>"
    file, image = received.iter_attachments()
    assert (file.get_filename(), file.get_content() == attachment) == ("données.bin", True)
    assert (image["Content-ID"], image.get_content()) == ("<logo>", b"\x89PNG\r\n")
    content = smtp.envelopes[0].content
    assert b"hidden@" not in content
    assert content.count(b"\n") == content.count(b"\r\n")
    assert not MailPiece.objects.exists()


def test_a_backend_that_reads_attributes_finds_them(settings, mailoutbox):
    settings.MOUL = {"MAIL_BACKEND": LOCMEM}
    if django.VERSION >= (6, 1):
        settings.MAILERS = {"default": {"BACKEND": BACKEND}}
    else:
        settings.EMAIL_BACKEND = BACKEND
    rich_message(b"\0\xff")
    drain()
    [sent] = mail.outbox
    assert (sent.subject, sent.body) == ("Passwort zurücksetzen", "Grüße\n.\nAnn")
    assert (sent.bcc, sent.tags) == (["hidden@example.com"], ["welcome"])
    assert sent.alternatives == [("<p>Grüße</p>", "text/html")]
    assert sent.attachments[0] == ("données.bin", b"\0\xff", "application/octet-stream")
    assert sent.attachments[1]["Content-ID"] == "<logo>"


def test_options_given_by_the_caller_reach_the_real_backend(capsys):
    backend = EmailBackend(backend="django.core.mail.backends.console.EmailBackend")
    backend.send_messages([mail.EmailMessage("Hello", "Grüße", to=["ann@example.com"])])
    drain()
    assert "Subject: Hello" in capsys.readouterr().out


def test_mail_rolls_back_with_the_transaction(smtp):
    with suppress(ZeroDivisionError), transaction.atomic():
        send()
        raise ZeroDivisionError
    assert (Job.objects.count(), MailPiece.objects.count()) == (0, 0)


def test_bad_mail_is_refused_in_the_caller(smtp):
    with pytest.raises(ValueError):
        mail.send_mail("Hello\nBcc: eve@example.com", "", None, ["ann@example.com"])
    message = mail.EmailMessage(to=["ann@example.com"])
    message.attach("big.bin", bytes(32 * 2**20))
    with pytest.raises(InvalidJob, match="Send a link"):
        message.send()
    assert not Job.objects.exists()


def test_a_permanent_refusal_is_discarded_and_can_be_retried_for_a_week(smtp):
    smtp.reply_to_data = "554 Looks like spam"
    send()
    job = attempt()
    assert (job.state, job.attempt) == ("discarded", 1)
    assert "554 Looks like spam" in str(job.errors)
    for days, is_kept in [(6, True), (8, False)]:
        Job.objects.update(discarded_at=timezone.now() - timedelta(days=days))
        list(prune(lambda worker: 3600))
        assert MailPiece.objects.exists() == is_kept
    assert "The message is gone" in str(attempt().errors)


def test_each_recipient_gets_one_copy_when_some_are_refused(smtp):
    smtp.refusals = {"grey@example.com": "451 Try later", "gone@example.com": "550 No such user"}
    send("ann@example.com", "grey@example.com", "gone@example.com")
    assert attempt().state == "retryable"
    del smtp.refusals["grey@example.com"]
    job = attempt()
    assert job.state == "discarded"
    assert "gone@example.com: 550 No such user" in str(job.errors)
    assert smtp.recipients == [["ann@example.com"], ["grey@example.com"]]
    assert len({message["Message-ID"] for message in smtp.messages}) == 1


class OneByOne(SMTPBackend):
    def send_messages(self, messages):
        (message,) = messages
        copies = (mail.EmailMessage(message.subject, to=[address]) for address in message.to)
        return super().send_messages(list(copies))


def test_each_recipient_gets_one_copy_from_a_backend_that_sends_one_by_one(smtp, settings):
    settings.MOUL = {"MAIL_BACKEND": f"{__name__}.OneByOne"}
    smtp.refusals = {"grey@example.com": "451 Try later"}
    send("ann@example.com", "grey@example.com", "zoe@example.com")
    assert attempt().state == "retryable"
    smtp.refusals = {}
    assert attempt().state == "completed"
    assert sorted(smtp.recipients) == [[f"{name}@example.com"] for name in ("ann", "grey", "zoe")]


def test_a_hang_and_a_temporary_refusal_are_retried(smtp, monkeypatch):
    send()
    smtp.hangs = True
    with monkeypatch.context() as patch:
        patch.setattr("django_moul.mail.delivery.SMTP_TIMEOUT_SECONDS", 0.2)
        assert attempt().state == "retryable"
    smtp.hangs = False
    smtp.reply_to_data = "451 Busy"
    assert attempt().state == "retryable"
    smtp.reply_to_data = "250 OK"
    assert (attempt().state, len(smtp.messages)) == ("completed", 1)


def test_a_server_that_is_slow_to_accept_gets_one_copy(smtp, monkeypatch):
    monkeypatch.setattr("django_moul.mail.delivery.SMTP_TIMEOUT_SECONDS", 0.5)
    smtp.seconds_to_accept = 0.7
    send()
    until(lambda: attempt() and smtp.messages)  # On a busy machine the greeting may time out.
    assert (Job.objects.get().state, len(smtp.messages)) == ("completed", 1)


@pytest.mark.parametrize(
    ("command", "code", "state"),
    [
        ("MAIL", 530, "retryable"),
        ("RCPT", 530, "retryable"),
        ("DATA", 530, "retryable"),
        ("RCPT", 552, "retryable"),
        ("MAIL", 552, "discarded"),
        ("DATA", 552, "discarded"),
    ],
)
def test_a_missing_login_and_too_many_recipients_are_not_for_good(smtp, command, code, state):
    replies = {"MAIL": "250 OK", "DATA": "250 OK", command: f"{code} No"}
    smtp.reply_to_sender, smtp.reply_to_data = replies["MAIL"], replies["DATA"]
    smtp.refusals = {"ann@example.com": replies["RCPT"]} if command == "RCPT" else {}
    send()
    assert attempt().state == state


def test_an_outage_is_retried_each_hour_for_five_days(smtp, settings):
    settings.MOUL = settings.MOUL | {"DEFAULTS": {"max_attempts": 3, "backoff": lambda attempt: 1}}
    send()
    waits = [delivery.send.backoff(number) for number in range(1, Job.objects.get().max_attempts)]
    assert max(waits) == 3600
    assert timedelta(days=5) < timedelta(seconds=sum(waits)) < timedelta(days=5, hours=3)


def test_an_error_from_an_http_api_is_retried(api):
    message = mail.EmailMessage("Hello", "Text", "shop@example.com", ["ann@example.com"])
    EmailBackend(backend=MAILGUN, **api.options).send_messages([message])
    api.status = 503
    assert attempt().state == "retryable"
    api.status = 200
    assert (attempt().state, len(api.received)) == ("completed", 1)


class Suppressing(BaseEmailBackend):
    def send_messages(self, messages):
        return 0


def test_a_backend_may_choose_to_send_nothing(smtp, settings):
    settings.MOUL = {"MAIL_BACKEND": f"{__name__}.Suppressing"}
    message = mail.EmailMessage(to=["ann@example.com"])
    EmailBackend().send_messages([message])
    assert (attempt().state, MailPiece.objects.count()) == ("completed", 0)


class Signed(mail.EmailMessage):
    def message(self, **kwargs):
        self.body += f"Yours, {self.author}"
        return super().message(**kwargs)


def test_a_message_is_sent_as_it_was_and_the_callers_is_not_changed(smtp):
    message = Signed("Hello", to=["ann@example.com"])
    message.author = "Tea"
    message.send()
    assert (message.body, message.extra_headers) == ("", {})
    message.to[0] = "bob@example.com"
    message.send()
    drain()
    assert smtp.recipients == [["ann@example.com"], ["bob@example.com"]]
    assert [each.get_content().strip() for each in smtp.messages] == ["Yours, Tea"] * 2
    assert len({each["Message-ID"] for each in smtp.messages}) == 2


def test_what_is_needed_and_cannot_be_pickled_is_refused_by_name(smtp, api):
    message = Signed("Hello", "", "shop@example.com", ["ann@example.com"])
    message.author = threading.Lock()
    with pytest.raises(InvalidJob, match="attribute 'author', which cannot be pickled"):
        message.send()

    class Local(mail.EmailMessage):
        pass

    with pytest.raises(InvalidJob, match=r"cannot be pickled: .*Local"):
        Local(to=["ann@example.com"]).send()
    assert not Job.objects.exists()

    # Without its `merge_data`, each recipient would see the others' addresses.
    message.merge_data = {"ann@example.com": {"name": threading.Lock()}}
    EmailBackend(backend=MAILGUN, **api.options).send_messages([message])
    assert "attribute 'merge_data'" in attempt().error
    assert not api.received


def test_a_message_is_loaded_only_if_one_of_the_sites_keys_signed_it(smtp, settings):
    send()
    old_key, settings.SECRET_KEY = settings.SECRET_KEY, "a new key"
    job = attempt()
    assert job.state == "retryable"
    assert "SECRET_KEY_FALLBACKS" in job.error
    settings.SECRET_KEY_FALLBACKS = [old_key]
    data = bytes(MailPiece.objects.get().data)
    MailPiece.objects.update(data=data.replace(b"ann@", b"eve@"))
    assert "not signed" in attempt().error
    MailPiece.objects.update(data=data)
    assert (attempt().state, smtp.recipients) == ("completed", [["ann@example.com"]])


def test_a_message_whose_class_is_gone_waits_for_it(smtp, monkeypatch):
    message = Signed("Hello", to=["ann@example.com"])
    message.author = "Tea"
    message.send()
    with monkeypatch.context() as patch:
        patch.delitem(globals(), "Signed")
        job = attempt()
    assert job.state == "retryable"
    assert "cannot be loaded" in job.error and "Signed" in job.error
    assert attempt().state == "completed"


def test_check_finds_a_misspelt_backend(settings):
    misspelt = "django.core.mail.backends.smpt.EmailBackend"
    settings.MOUL = {"MAIL_BACKEND": misspelt}
    settings.MAILERS = {"bulk": {"BACKEND": BACKEND, "OPTIONS": {"backend": misspelt}}}
    first, second = checks.run_checks(tags=["moul"])
    assert first.msg.startswith("MOUL['MAIL_BACKEND']: ") and "smpt" in first.msg
    assert second.msg.startswith("MAILERS['bulk']['OPTIONS']['backend']: ")


def test_a_default_retry_on_does_not_keep_mail_from_being_retried(smtp, settings):
    settings.MOUL = settings.MOUL | {"DEFAULTS": {"retry_on": KeyError}}
    smtp.reply_to_data = "451 Try later"
    mail.send_mail("Hello", "Text", "shop@example.com", ["ann@example.com"])
    drain(raise_errors=False)
    assert Job.objects.get().state == "retryable"


def test_nobody_can_read_it_in_the_admin_or_over_rest(smtp, admin_client, settings):
    smtp.reply_to_data = "451 Busy"
    send()
    job = attempt()
    key = {"X-Admin-Key": settings.MOUL["ADMIN_KEY"]}
    for url in f"/admin/django_moul/job/{job.id}/change/", "/api/moul/default/records":
        page = admin_client.get(url, headers=key, follow=True).content.decode()
        assert "ann@example.com" in page
        assert SECRET not in page
    job.delete()
    assert not MailPiece.objects.exists()


def test_a_mail_jobs_failure_enqueues_no_mail(smtp, settings):
    def tell_admins(job, **kwargs):
        reports.append(job.id)
        mail.mail_admins("A job failed", job.id)

    reports = []
    settings.ADMINS = [
        "ops@example.com" if django.VERSION >= (6, 0) else ("Ops", "ops@example.com")
    ]
    smtp.reply_to_data = "451 Busy"
    handler = AdminEmailHandler()
    logging.getLogger("django_moul").addHandler(handler)
    signals.job_failed.connect(tell_admins)
    try:
        send()
        assert [attempt().id] == reports
    finally:
        signals.job_failed.disconnect(tell_admins)
        logging.getLogger("django_moul").removeHandler(handler)


def test_receivers_hear_of_it_once_no_lock_is_held(smtp, transactional_db):
    def receiver(job, **kwargs):
        in_transaction.append(connection.in_atomic_block)

    in_transaction = []
    signals.job_enqueued.connect(receiver)
    try:
        mail.send_mass_mail([("Hello", "Text", None, ["ann@example.com"])] * 2)
    finally:
        signals.job_enqueued.disconnect(receiver)
    assert in_transaction == [False, False]


def test_in_eager_mode_it_is_sent_at_once(smtp, settings):
    settings.MOUL = {"EAGER": True}
    send()
    assert len(smtp.messages) == 1


def test_a_worker_sends_mail_from_async_code_and_from_a_committed_transaction(smtp, site):
    async def view():
        send()

    asyncio.run(view())
    with transaction.atomic():
        send("bob@example.com")
    site.burst(**mail_settings(smtp.port))
    assert sorted(smtp.recipients) == [["ann@example.com"], ["bob@example.com"]]


def send_from_a_process():
    send()


def test_with_the_database_down_it_is_sent_at_once(smtp, site, tmp_path):
    missing = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "missing/db")}
    settings = mail_settings(smtp.port) | {"DATABASES": {"default": missing}}
    process = site.call(send_from_a_process, **settings)
    assert process.wait(60) == 0, process.output
    assert smtp.recipients == [["ann@example.com"]]


def send_in_transactions():
    with suppress(ZeroDivisionError), transaction.atomic():
        send("never@example.com")
        raise ZeroDivisionError
    with transaction.atomic():
        send()
        assert not MailPiece.objects.exists()
    drain()


@pytest.mark.slow
def test_with_jobs_in_a_database_of_their_own_it_waits_for_the_commit(smtp, site, tmp_path):
    other = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "site.sqlite3")}
    databases = {"default": other, "jobs": site.database}
    settings = mail_settings(smtp.port) | {"DATABASES": databases, "MOUL": {"DATABASE": "jobs"}}
    process = site.call(send_in_transactions, **settings)
    assert process.wait(60) == 0, process.output
    assert smtp.recipients == [["ann@example.com"]]


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_a_mail_job_that_has_to_be_abandoned_enqueues_no_mail(smtp, site):
    smtp.hangs = True
    send()
    Job.objects.update(timeout=0.2)
    report = {"class": "django.utils.log.AdminEmailHandler", "level": "ERROR"}
    loggers = {"django_moul": {"handlers": ["report"]}}
    worker = site.worker(
        LOGGING={"version": 1, "handlers": {"report": report}, "loggers": loggers},
        ADMINS=["ops@example.com" if django.VERSION >= (6, 0) else ("Ops", "ops@example.com")],
        **mail_settings(smtp.port),
    )
    reaches(Job.objects.get(), "retryable")
    until(lambda: "Timed out" in worker.output)
    assert Job.objects.count() == 1


@pytest.mark.parametrize(
    "path", ["django.core.mail.backends.smtp", "django_moul.mail.EmailBackend"]
)
def test_check_refuses_a_real_backend_that_could_not_send(settings, path):
    settings.MOUL = {"MAIL_BACKEND": path}
    (error,) = checks.run_checks(tags=["moul"])
    assert f"{path} is not the class of a backend that sends mail" in error.msg
