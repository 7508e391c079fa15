"""The folder through which the processes on one host reach each other. There may be none."""

import hashlib
import os
import tempfile
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname


def folder(connection: Any) -> str | None:
    """The folder for this database, which exists once a worker has run."""
    settings = connection.settings_dict
    if connection.vendor == "sqlite":
        return beside(settings["NAME"])
    return _private(settings["HOST"], settings["PORT"], settings["NAME"])


def create(connection: Any) -> str | None:
    """Make the folder if need be, and return it. None means that nodes must do without."""
    path = folder(connection)
    if path is None:
        return None
    try:
        if connection.vendor == "sqlite":
            _create_like_its_parent(path)
            return path
        os.makedirs(path, 0o700, exist_ok=True)
        # Anyone can make a folder in /tmp, and its owner could fake the death of our nodes.
        return path if os.lstat(path).st_uid == _user() else None
    except OSError:
        return None


def _create_like_its_parent(path: str) -> None:
    """The site may run as another user. Whoever can write to the database may use the folder."""
    with suppress(FileExistsError):
        os.mkdir(path)
        parent = os.stat(os.path.dirname(path))
        os.chmod(path, parent.st_mode)
        with suppress(PermissionError, AttributeError):  # Windows has no chown.
            os.chown(path, parent.st_uid, parent.st_gid)


@cache
def sqlite_file(name: object) -> str:
    """The path that a SQLite database's NAME stands for. It may be a path or a URI."""
    path = str(name)
    if path.startswith("file:"):
        path = url2pathname(urlsplit(path).path)
    return os.path.realpath(path)


def beside(name: object) -> str:
    """The folder for the SQLite database with this NAME."""
    return f"{sqlite_file(name)}-moul"


@cache
def _private(*address: object) -> str | None:
    digest = hashlib.sha256(" ".join(map(str, address)).encode()).hexdigest()[:16]
    try:
        return os.path.join(tempfile.gettempdir(), f"moul-{_user()}-{digest}")
    except OSError:  # No folder is writable.
        return None


def _user() -> int:
    """Windows gives each user a temporary folder, and reports 0 as the owner of every file."""
    return os.getuid() if hasattr(os, "getuid") else 0
