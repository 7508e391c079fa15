"""Downloading Celery's integration tests, and running them against either worker."""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path

from tests.servers import HOST, Redis, fresh_database

ROOT = Path(__file__).parents[3]
FOLDER = "t/integration/"
FILES = ["test_tasks.py", "test_canvas.py"]


def download():
    """Unpack the tests of the installed Celery into this environment, once."""
    release = f"celery-{version('celery')}"
    cache = Path(sys.prefix, "celery-tests")
    if not (cache / release).exists():
        wanted = ["--no-deps", "--no-binary", "celery", release.replace("-", "==")]
        pip = [sys.executable, "-m", "pip", "download", "-q", "--dest", cache]
        subprocess.run([*pip, *wanted], check=True)
        with tarfile.open(cache / f"{release}.tar.gz") as archive:
            tests = [each for each in archive if each.name.startswith(f"{release}/t/")]
            archive.extractall(cache, tests, filter="data")
    return cache / release


def run(worker, cases=FILES, keywords=""):
    """Each case's outcome with the worker "redis" or "moul"."""
    source = download()
    server = os.environ.get("DATABASE_URL")
    # Even with our worker, some of the tasks note what they do in Redis.
    with (
        Redis() as redis,
        tempfile.TemporaryDirectory() as folder,
        fresh_database(server) if server else nullcontext(f"sqlite:///{folder}/db") as database,
    ):
        report = Path(folder, "report.json")
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(source)]),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "DJANGO_SETTINGS_MODULE": "tests.celery.suite.site" if worker == "moul" else "",
            "TEST_BROKER": "moul://" if worker == "moul" else redis.url,
            "TEST_BACKEND": redis.url,
            "REDIS_HOST": HOST,
            "REDIS_PORT": str(redis.port),
            "SUITE_DATABASE": database,
            "SUITE_REPORT": str(report),
        }
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--noconftest"]
        command += ["-c", os.devnull, "--rootdir", ".", "-p", "no:cacheprovider"]
        command += ["-p", "pytest_timeout", "-p", "tests.celery.suite.plugin"]
        command += ["-o", "python_classes=test_*", "-k", keywords]
        command += [FOLDER + case for case in cases]
        subprocess.run(command, cwd=source, env=environment)
        outcomes = json.loads(report.read_text())
    return {case.removeprefix(FOLDER): outcome for case, outcome in outcomes.items()}
