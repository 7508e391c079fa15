import json

import pytest
from django.conf import settings
from django.test import Client

KEY = settings.MOUL["ADMIN_KEY"]


class Api(Client):
    """Paths are below the API's root. A body that is not text or bytes is sent as JSON."""

    def __call__(self, method, path, body=b"", content_type="application/json", **extra):
        body = body if isinstance(body, str | bytes) else json.dumps(body)
        return self.generic(method, f"/api/moul/{path}", body, content_type, **extra)


@pytest.fixture
def api(db):
    return Api(headers={"X-Admin-Key": KEY}, enforce_csrf_checks=True)
