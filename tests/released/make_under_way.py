"""Makes a dump of work that a deploy interrupts: flows, decorated workers' jobs and mail.

`0.2.0-under-way.sql` was made with the package of commit 92f0944 first on the path:

python -P -m tests.released.make_under_way > tests/released/VERSION-under-way.sql
"""

import json
import os
import re
import tempfile
from datetime import date
from decimal import Decimal
from email.message import MIMEPart
from pathlib import Path

import django
from aiosmtpd.controller import Controller
from django.core import mail
from django.core.management import call_command
from django.db import connection
from django.test import override_settings
from freezegun import freeze_time

from tests.mail.conftest import Server, mail_settings
from tests.released.make_dump import MADE_AT


def start_flows():
    # Django has to be set up before these can be imported.
    from django_moul import emit
    from django_moul.testing import drain
    from tests.released import under_way

    for name in "sleeper", "async_sleeper", "inbox", "one_child", "many_children", "retrying":
        getattr(under_way, name).using(id=name).enqueue()
    under_way.listener.using(id="no_timeout").enqueue(["paid", "refused"])
    under_way.listener.using(id="far_timeout").enqueue(["shipped"], under_way.DECADES)
    under_way.listener.using(id="past_timeout").enqueue(["never"], under_way.DECADES / 10**6)
    under_way.listener.using(id="answered").enqueue(["approved"])
    emit("letter", "a")
    drain(raise_errors=False)
    emit("approved", {"by": 7}, id="approval-1")
    emit("letter", "b")


def enqueue_decorated():
    from tests.released import under_way

    amount, day = Decimal("1.10"), date(2026, 1, 31)
    under_way.passed_on.using(id="passed_on").enqueue(amount, day)
    under_way.passed_on_many.using(id="passed_on_many").enqueue(amount, amount, amount)
    under_way.counted.using(id="by_position").enqueue(amount, day)
    under_way.counted.using(id="mixed").enqueue(amount, on=day)
    under_way.counted.using(id="by_keyword").enqueue(amount=amount, on=day)
    under_way.counted_many.using(id="counted_many").enqueue(amount, amount, amount)
    under_way.supplied.using(id="supplied").enqueue(amount)
    under_way.looked_up.using(id="looked_up").enqueue(17, amount)


def send_to_one_of_two(server):
    from django_moul.testing import drain

    server.refusals = {"later@example.com": "451 Try later"}
    mail.send_mail("Half sent", "Text", None, ["first@example.com", "later@example.com"])
    drain(raise_errors=False)


class Stamped(mail.EmailMessage):
    def message(self, **kwargs):
        message = super().message(**kwargs)
        message["X-Stamp"] = "by a subclass"
        return message


def enqueue_mail():
    mail.send_mail("Plain", "Hello", "shop@example.com", ["plain@example.com"])
    Stamped("Stamped", "Hello", to=["stamped@example.com"]).send()
    rich = mail.EmailMultiAlternatives(
        "Grüße",
        "Grüße\n.\nAnn",
        "Tea <shop@example.com>",
        ["Zoë <zoe@example.com>"],
        cc=["cc@example.com"],
        bcc=["hidden@example.com"],
        headers={"List-Unsubscribe": "<https://example.com/stop>"},
    )
    rich.attach_alternative("<p>Grüße</p>", "text/html")
    rich.attach("données.bin", bytes(range(256)), "application/octet-stream")
    logo = MIMEPart()
    logo.set_content(b"\x89PNG\r\n", "image", "png", cid="<logo>")
    rich.attach(logo)
    rich.tags = ["welcome"]
    rich.send()


def main():
    server = Server()
    controller = Controller(server, "127.0.0.1", server.port)
    controller.start()
    with tempfile.TemporaryDirectory() as folder:
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{folder}/db"}
        os.environ["TEST_SETTINGS"] = json.dumps({"DATABASES": {"default": database}})
        os.environ["TEST_EVENTS"] = f"{folder}/events"
        Path(folder, "events").touch()
        os.environ["DJANGO_SETTINGS_MODULE"] = "tests.released.settings"
        django.setup()
        mail.DNS_NAME._fqdn = "example.com"  # A Message-ID would have this machine's name in it.
        with freeze_time(MADE_AT), override_settings(**mail_settings(server.port)):
            call_command("migrate", verbosity=0)
            send_to_one_of_two(server)
            start_flows()
            enqueue_decorated()
            enqueue_mail()
        dump = "\n".join(connection.connection.iterdump())
    controller.stop()
    print(re.sub(r'File \\"[^"]*/', r'File \\"', dump))  # Tracebacks have this machine's folders.


if __name__ == "__main__":
    main()
