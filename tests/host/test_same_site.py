"""A site behaves with django-moul installed as it does without."""

import json
import os
import sqlite3
from contextlib import closing

import pytest
from django.core.management import call_command
from django.db import connection

from tests.app.workers import echo

CASES = int(os.environ.get("ORACLE_CASES", "150"))


@pytest.mark.oracle
@pytest.mark.parametrize("kind", ["usual_site", "awkward_site"])
def test_a_site_sees_the_same_with_the_app_and_without(site, tmp_path, kind):
    def seen_with(*apps):
        folder = tmp_path / f"{len(apps)} apps"
        folder.mkdir()
        server = None if connection.vendor == "sqlite" else site.database
        given = {
            "site": kind,
            "apps": apps,
            "server": server,
            "cases": CASES,
            "folder": str(folder),
        }
        process = site.python("-m", "tests.host.random_site", json.dumps(given))
        assert process.wait() == 0, process.output
        return json.loads((folder / "seen.json").read_text())

    expected, found = seen_with(), seen_with("django_moul")
    assert len(expected) > 3 * CASES
    for place, (theirs, ours) in enumerate(zip(expected, found, strict=False)):
        assert ours == theirs, expected[max(0, place - 20) : place]
    assert len(found) == len(expected)


def migrate_and_run_jobs():
    call_command("migrate", verbosity=0)
    jobs = [echo.enqueue("a secret"), echo.enqueue("long" * 5000)]
    call_command("moul_worker", "--burst")
    assert [job.get_result(0) for job in jobs] == ["a secret", "long" * 5000]
    connection.close()


def run_jobs_on(site, database):
    process = site.call(migrate_and_run_jobs, DATABASES={"default": database})
    assert process.wait(100) == 0, process.output
    assert "Error" not in process.output


@pytest.mark.on("sqlite")
@pytest.mark.slow
def test_jobs_run_in_a_sqlcipher_file_which_stays_encrypted(site, tmp_path):
    run_jobs_on(site, {"ENGINE": "tests.host.cipher", "NAME": str(tmp_path / "db")})
    assert b"a secret" not in (tmp_path / "db").read_bytes()
    refused = pytest.raises(sqlite3.DatabaseError, match="not a database")
    with closing(sqlite3.connect(tmp_path / "db")) as plain, refused:
        plain.execute("SELECT * FROM moul_job")


@pytest.mark.on("sqlite")
@pytest.mark.slow
def test_a_percent_encoded_uri_makes_no_stray_file(site, tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    name = f"file://localhost{folder}/my%20site%3F?cache=private#part"
    run_jobs_on(site, site.database | {"NAME": name})
    assert {file.name for file in folder.iterdir()} == {"my site?", "my site?-moul"}
