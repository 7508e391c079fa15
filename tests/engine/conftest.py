from urllib.parse import quote, urlsplit

import pytest
from django.db import connection

from tests.servers import Proxy


@pytest.fixture
def server_url(site):
    login = "{}:{}".format(*(quote(site.database[key], safe="") for key in ("USER", "PASSWORD")))
    scheme = {"postgresql": "postgres", "mysql": "mysql"}[connection.vendor]
    return "{}://{}@{HOST}:{PORT}/{NAME}".format(scheme, login, **site.database)


@pytest.fixture
def proxy(site, server_url):
    """A way to the database that the test can cut. `proxy.databases` leads a process through it."""
    with Proxy(server_url) as proxy:
        address = {"HOST": "127.0.0.1", "PORT": urlsplit(proxy.url).port}
        proxy.databases = {"default": site.database | address}
        yield proxy


@pytest.fixture
def elsewhere(tmp_path):
    """The environment of a process on another host, which hears none of this host's bells."""
    (tmp_path / "elsewhere").mkdir()
    return {"TMPDIR": str(tmp_path / "elsewhere")}
