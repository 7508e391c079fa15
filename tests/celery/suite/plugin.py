"""Celery's own fixtures, with a worker in another process in place of one on a thread."""

import json
import os
import subprocess
import sys
from pathlib import Path

import django
import pytest
from celery.contrib.pytest import *  # noqa: F403
from django.core.management import call_command
from t.integration import conftest

from tests.celery.suite import site

CASE_SECONDS = 45

# These are the suite's settings, and some of them replace fixtures of the plugin above.
for name in ("celery_config", "celery_enable_logging", "app", "manager", "ZZZZ_set_app_current"):
    globals()[name] = getattr(conftest, name)

outcomes = {}


@pytest.fixture(scope="session", autouse=True)
def celery_session_worker(celery_session_app):
    if site.IS_OURS:
        call_command("migrate", verbosity=0)
        command = ["django", "moul_worker", "--processes", "1"]
    else:
        command = ["celery", "--app", f"{site.__name__}.app", "worker", "--concurrency", "1"]
        command += ["--without-mingle", "--without-gossip"]
    with subprocess.Popen([sys.executable, "-m", *command]) as worker:
        try:
            assert celery_session_app.send_task("celery.ping").get(timeout=60) == "pong"
            yield
        finally:
            worker.terminate()


def pytest_configure(config):
    config.addinivalue_line("markers", "flaky: Celery would run it again, but we do not")
    if site.IS_OURS:
        django.setup()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(CASE_SECONDS), append=False)


def pytest_runtest_logreport(report):
    if outcomes.get(report.nodeid, "passed") == "passed":
        outcomes[report.nodeid] = report.outcome


def pytest_sessionfinish():
    Path(os.environ["SUITE_REPORT"]).write_text(json.dumps(outcomes))
