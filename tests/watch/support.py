"""Readers of a watch URL, and real web servers for them."""

import json
import socket
from contextlib import suppress

from tests.events import until

IMPORTS = {"IMPORTS": ["tests.watch.jobs"]}


class Reader:
    """Follows a job's stream as the manual says to."""

    def __init__(self, client, job):
        self.client = client
        self.url = job.watch_url()
        self.chunks = []
        self.cursor = 0
        self.resets = 0

    def read_once(self):
        update = self.client.get(self.url, {"cursor": self.cursor}).json()
        if update["reset"]:
            self.chunks = []
            self.resets += 1
        self.chunks = self.chunks + update["chunks"]
        self.cursor = update["cursor"]
        return update

    def read(self):
        while self.read_once()["more"]:
            pass
        return self.chunks


def parse_event(text):
    fields = dict(line.split(": ", 1) for line in text.strip().split("\n"))
    return fields["id"], json.loads(fields["data"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def serve(site, server, port, **settings):
    """Start the shop under "runserver" or "uvicorn", with no worker."""
    command = {
        "runserver": ["django", "runserver", "--noreload", port],
        "uvicorn": ["uvicorn", "testproject.asgi:application", "--port", port],
    }
    process = site.python("-m", *command[server], **settings)

    def is_listening():
        assert process.poll() is None, process.output
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    until(is_listening, 60)
    return process
