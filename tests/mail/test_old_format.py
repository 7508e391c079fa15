"""A backend's changes also count for mail that 0.2.0 queued."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from django_moul.mail import send
from django_moul.models import MailPiece
from django_moul.testing import drain
from tests.mail.conftest import BACKEND

DUMP = Path(__file__).parents[1] / "released" / "0.2.0-under-way.sql"


@pytest.mark.django_db
def test_a_staging_backend_redirects_it(smtp, settings):
    with closing(sqlite3.connect(":memory:")) as old:
        old.executescript(DUMP.read_text())
        (data,) = old.execute("SELECT data FROM moul_mail_piece ORDER BY id DESC").fetchone()
    staging = "tests.mail.test_same_as_direct.StagingBackend"
    options = {"backend": staging, "host": "127.0.0.1", "port": smtp.port}
    settings.MAILERS = {"default": {"BACKEND": BACKEND, "OPTIONS": options}}
    MailPiece.objects.create(job=send.enqueue([], "default"), number=0, data=data)
    drain()
    assert smtp.recipients == [["staging@example.com"]]
    (received,) = smtp.messages
    assert (received["To"], received["Subject"]) == ("staging@example.com", "[July] Grüße")
    file, logo = received.iter_attachments()
    assert (file.get_content(), logo.get_content()) == (bytes(range(256)), b"\x89PNG\r\n")
