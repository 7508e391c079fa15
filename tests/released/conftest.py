import os
import subprocess
from pathlib import Path

import dj_database_url
import pytest

from tests.servers import fresh_database

ROOT = Path(__file__).parents[2]
RELEASES = {"0.1.0": "693d1b6", "0.2.0": "92f0944"}


@pytest.fixture(scope="session")
def old_tree(tmp_path_factory):
    """A folder with the package of 0.1.0."""
    return unpack("0.1.0", tmp_path_factory.mktemp("released"), "django_moul")


def unpack(release, folder, *paths):
    command = ["git", "archive", RELEASES[release], *paths]
    archive = subprocess.check_output(command, cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


@pytest.fixture
def new_code():
    """Keyword arguments for `site`, to start a process of the site in `settings.py`."""
    return {"env": {"DJANGO_SETTINGS_MODULE": "tests.released.settings"}}


@pytest.fixture
def old_code(new_code, old_tree):
    """As `new_code`, but the process imports the released package."""
    # Without PYTHONSAFEPATH the working directory, with today's package, would come first.
    paths = {"PYTHONPATH": os.pathsep.join([str(old_tree), str(ROOT)]), "PYTHONSAFEPATH": "1"}
    return {"env": new_code["env"] | paths}


@pytest.fixture
def empty_database(site, tmp_path):
    """A DATABASES setting for a database that has no tables."""
    server = os.environ.get("DATABASE_URL")
    if not server:
        yield {"default": site.database | {"NAME": str(tmp_path / "empty")}}
        return
    with fresh_database(server) as url:
        yield {"default": dj_database_url.parse(url)}
        site.close()  # MySQL would not drop a database that a process still has locks in.
