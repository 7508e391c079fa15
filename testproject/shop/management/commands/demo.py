import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import BaseCommand, CommandError, call_command

from django_moul import emit, enqueue_many
from testproject.shop import checkout
from testproject.shop.models import Order, Product
from testproject.shop.workers import refresh_prices, send_email

HOST, PORT = "127.0.0.1", 8090
TEAS = {"Assam": 650, "Darjeeling": 1200, "Jasmine": 800, "Rooibos": 550, "Sencha": 950}
WELCOME = f"""
The shop    http://{HOST}:{PORT}/
The admin   http://{HOST}:{PORT}/admin/   Log in as "demo", with the password "demo".

Each order is a flow that waits for you. Open one under Orders, approve or refuse it, and follow
its flow. The teapot has no weight, so shipping it fails into the dead-letter queue. Give it one
under Products, then retry the job. To send a mail, which the worker prints here:

curl -X POST "http://localhost:{PORT}/api/moul/tasks_queue/records" \\
  -H "X-Admin-Key: {settings.MOUL["ADMIN_KEY"]}" \\
  -H "Content-Type: application/json" \\
  -d '{{
    "worker": "SendEmailNotification",
    "priority": 1,
    "max_attempts": 10,
    "args": {{
      "to": "user@example.com",
      "template": "welcome_email",
      "userId": "usr_9921"
    }}
  }}'

Ctrl-C stops the site and the worker.
"""


class Command(BaseCommand):
    help = "Run the shop and a worker, with sample jobs and a light stream of orders."

    def handle(self, **options: object) -> None:
        try:
            socket.create_server((HOST, PORT)).close()
        except OSError as error:
            raise CommandError(f"Port {PORT} is in use. Is the demo already running?") from error
        call_command("migrate", verbosity=0)
        open_shop()
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(stop, signal.default_int_handler)
        with suppress(KeyboardInterrupt), running_site() as site:
            time.sleep(4)  # Let the sample jobs' output pass, so that this stays on the screen.
            print(WELCOME, flush=True)
            while site.poll() is None:
                time.sleep(20)
                print(f"\nA customer orders. See http://{HOST}:{PORT}/admin/ (demo, demo).")
                place_order(random.choice(list(TEAS)), is_approved=random.random() < 0.5)
            raise CommandError("The site has stopped.")


def open_shop() -> None:
    if not User.objects.filter(username="demo").exists():
        User.objects.create_superuser("demo", password="demo")
    for name, cents in TEAS.items():
        Product.objects.get_or_create(name=name, defaults={"cents": cents, "grams": 100})
    Product.objects.update_or_create(name="Teapot", defaults={"cents": 3400, "grams": None})
    place_order("Jasmine", is_approved=True)
    place_order("Assam", card=Order.Card.declined)
    place_order("Teapot", is_approved=True)
    place_order("Sencha")
    refresh_prices.enqueue()
    reminder = send_email.using(delay=3600, tags=["newsletter"])
    enqueue_many(reminder.prepare(f"reader{n}@example.com", "newsletter") for n in range(5))


def place_order(name: str, card: str = Order.Card.valid, *, is_approved: bool = False) -> None:
    email = f"customer{random.randrange(100)}@example.com"
    order = Order(product=Product.objects.get(name=name), email=email, card=card)
    with suppress(checkout.SoldOut):
        checkout.place(order)
        if is_approved:  # An event counts even if it comes before the flow waits for it.
            emit(f"approved:{order.pk}")


@contextmanager
def running_site() -> Iterator[subprocess.Popen[bytes]]:
    """Run the development server. Its wsgi.py calls `with_worker`, which starts the worker."""
    manage = [sys.executable, settings.BASE_DIR / "manage.py"]
    command = [*manage, "runserver", f"{HOST}:{PORT}", "--noreload"]
    # A session of its own keeps Ctrl-C from reaching it, so it is asked to stop only once.
    with subprocess.Popen(command, start_new_session=True) as site:
        try:
            yield site
        finally:
            site.send_signal(signal.SIGINT)
            site.wait()
