import asyncio
import email
import email.policy
import socket

import django
import pytest
from aiosmtpd.controller import Controller

from tests.mail.api import serving

BACKEND = "django_moul.mail.EmailBackend"


class Server:
    """A real SMTP server, whose replies a test chooses."""

    def __init__(self):
        self.envelopes = []
        self.refusals = {}  # The reply for each recipient who is refused.
        self.reply_to_data = "250 OK"
        self.reply_to_sender = "250 OK"
        self.hangs = False
        self.seconds_to_accept = 0
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    @property
    def messages(self):
        return [
            email.message_from_bytes(envelope.content, policy=email.policy.default)
            for envelope in self.envelopes
        ]

    @property
    def recipients(self):
        return [envelope.rcpt_tos for envelope in self.envelopes]

    async def handle_MAIL(self, server, session, envelope, address, options):
        envelope.mail_from = address
        return self.reply_to_sender

    async def handle_RCPT(self, server, session, envelope, address, options):
        if self.hangs:
            await asyncio.Event().wait()
        if address in self.refusals:
            return self.refusals[address]
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        if self.reply_to_data.startswith("250"):
            self.envelopes.append(envelope)
        await asyncio.sleep(self.seconds_to_accept)
        return self.reply_to_data


def mail_settings(port, **options):
    """The settings that this version of Django prefers."""
    if django.VERSION >= (6, 1):
        options |= {"host": "127.0.0.1", "port": port}
        return {"MAILERS": {"default": {"BACKEND": BACKEND, "OPTIONS": options}}}
    options |= {"backend": BACKEND, "host": "127.0.0.1", "port": port}
    return {f"EMAIL_{name.upper()}": value for name, value in options.items()}


@pytest.fixture
def smtp(settings):
    server = Server()
    controller = Controller(server, "127.0.0.1", server.port, data_size_limit=0)
    controller.start()
    for name, value in mail_settings(server.port).items():
        setattr(settings, name, value)
    yield server
    controller.stop()


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving() as server:
        yield server
