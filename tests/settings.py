"""The shop's settings, on the database that DATABASE_URL names, or else on a SQLite file."""

import json
import os
import tempfile

import dj_database_url

from testproject.settings import *  # noqa: F403
from testproject.settings import INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "tests.app"]
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]

# Files and names differ by process, so that runs can share a machine or a server.
if url := os.environ.get("DATABASE_URL"):
    DATABASES = {"default": dj_database_url.parse(url)}
    DATABASES["default"]["TEST"] = {"NAME": f"test_moul_{os.getpid()}"}
else:
    path = os.path.join(tempfile.gettempdir(), f"test_moul_{os.getpid()}.sqlite3")
    DATABASES = {
        "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": path, "TEST": {"NAME": path}}
    }

# What a test has asked of the processes that it starts.
globals().update(json.loads(os.environ.get("TEST_SETTINGS", "{}")))
