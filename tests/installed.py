"""The package as users get it, in a new site. It needs a package index: `make test-install`."""

import os
import subprocess
import sys

import pytest

from tests.test_docs import ROOT, examples

WORKERS = """
from pathlib import Path
from django_moul import worker

@worker(max_attempts=1)
def publish(name: str):
    return Path(name).read_text()
"""

STORY = """
from pathlib import Path
from django.contrib.auth.models import User
from django.contrib.staticfiles import finders
from django.core.management import call_command
from django.test import Client
from blog.workers import publish

job = publish.enqueue("post.txt")
call_command("moul_worker", "--burst")
client = Client(headers={"host": "localhost"})
client.force_login(User.objects.create_superuser("operator"))
for page in ("overview/", "deadletter/", "job/", f"job/{job.id}/change/"):
    assert client.get(f"/admin/django_moul/{page}").status_code == 200, page
assert b"FileNotFoundError" in client.get("/admin/django_moul/deadletter/").content
assert finders.find("django_moul")

Path("post.txt").write_text("hello")
call_command("moul_worker", "retry", "default")
call_command("moul_worker", "--burst")
print("result:", job.get_result(timeout=0))
"""


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_site_retries_a_job_and_runs_the_tutorial(source, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("DJANGO")}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", "venv")
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", ROOT)
    run(python, "-m", "pip", "install", next(tmp_path.glob("*.whl"), f"git+file://{ROOT}"))
    run(python, "-m", "django", "startproject", "mysite", ".")
    run(python, "manage.py", "startapp", "blog")
    with (tmp_path / "mysite/settings.py").open("a") as settings:
        settings.write("INSTALLED_APPS += ['django_moul', 'blog']\n")
    (tmp_path / "blog/workers.py").write_text(WORKERS)
    run(python, "manage.py", "migrate")
    assert "result: hello" in run(python, "manage.py", "shell", "-c", STORY)

    run(python, "manage.py", "startapp", "shop")
    with (tmp_path / "mysite/settings.py").open("a") as settings:
        settings.write("INSTALLED_APPS += ['shop']\n")
    for example in examples(ROOT / "docs/tutorial.md"):
        name = example.splitlines()[0].removeprefix("# ")  # Each begins with its file's name.
        with (tmp_path / name).open("a") as file:
            file.write(example)
    assert "Charging 4 for order 1" in run(python, "manage.py", "test")
