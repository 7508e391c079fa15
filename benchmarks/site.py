"""A throwaway site, on the server that DATABASE_URL names or else in a SQLite file.

Importing this sets Django up.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import dj_database_url
import django
from django.core.management import call_command
from django.db import connection

from tests.servers import fresh_database

os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.site_settings"
django.setup()

from django_moul.db import database  # noqa: E402
from django_moul.schedules.periodic import schedules  # noqa: E402

schedules.clear()


@contextmanager
def empty_database() -> Iterator[dict[str, str]]:
    """Yields the environment in which another process finds it."""
    server = os.environ.get("DATABASE_URL")
    with (
        tempfile.TemporaryDirectory() as folder,
        fresh_database(server) if server else nullcontext(f"sqlite:///{folder}/db") as url,
    ):
        connection.settings_dict["NAME"] = dj_database_url.parse(url)["NAME"]
        call_command("migrate", verbosity=0)
        database().prepare()  # As the first start of a worker leaves it.
        try:
            yield os.environ | {"DATABASE_URL": url}
        finally:
            connection.close()
