"""A local stand-in for Mailgun's HTTP API, for django-anymail to send to."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

MAILGUN = "anymail.backends.mailgun.EmailBackend"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if boundary := self.headers.get_boundary():  # It is random.
            body = body.replace(boundary.encode(), b"BOUNDARY")
        if self.server.status == 200:
            self.server.received.append((self.path, self.headers["Authorization"], body))
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(json.dumps({"id": "<1@example.com>", "message": "Queued."}).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def serving():
    """The server's `options` are those of a backend that sends to it."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received = []
        server.status = 200
        server.options = {"api_key": "key", "api_url": f"http://127.0.0.1:{server.server_port}/v3"}
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
