"""What type checkers tell a user, who has neither our settings nor Django's mypy plugin."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FLOW = """
from dataclasses import dataclass
from decimal import Decimal
from typing import assert_type

from django_moul import ChildFailed, Event, Prepared, RunningJob, current_job, worker


@dataclass
class Parcel:
    weight: Decimal


@worker
def pack(item: str) -> Parcel:
    return Parcel(Decimal(1))


@worker(queue="scales")
async def weigh(item: str) -> Decimal:
    return Decimal(1)


def packing() -> Prepared[Parcel]:
    return pack.prepare("tea")


def flow(job: RunningJob) -> None:
    assert_type(current_job(), RunningJob)
    assert_type(job.run("plain", pack.prepare("tea")), Parcel)
    assert_type(job.run("async", weigh.prepare("tea")), Decimal)
    assert_type(job.run("options", pack.using(priority=1).prepare("tea")), Parcel)
    assert_type(job.step("step", Parcel, Decimal(1)), Parcel)
    assert_type(job.wait_for("for ever", "paid"), Event)
    assert_type(job.wait_for("for a while", "paid", 60), Event | None)
    assert_type(job.enqueue("once", packing()), str)
    try:
        assert_type(job.run("may fail", packing(), when="finished"), Parcel)
    except ChildFailed as failure:
        assert_type(failure.id, str)
    job.run("misused", packing()).colour  # Wrong.
    pack.prepare(17)  # Wrong.


async def async_flow(job: RunningJob) -> None:
    assert_type(await job.arun("plain", pack.prepare("tea")), Parcel)
    assert_type(await job.arun("async", weigh.prepare("tea")), Decimal)
    assert_type(await job.await_for("for ever", "paid"), Event)
"""

CHECKERS = {
    # As for an installed package, errors in our own source are not the user's.
    "mypy": ["--strict", "--follow-imports=silent"],
    "pyright": ["--pythonpath", sys.executable],
}


@pytest.mark.slow
@pytest.mark.on("sqlite")
@pytest.mark.parametrize("checker", CHECKERS)
def test_a_child_gives_its_own_type(checker, tmp_path):
    (tmp_path / "flow.py").write_text(FLOW)
    (tmp_path / "django_moul").symlink_to(Path(__file__).parent.parent / "django_moul")
    command = [sys.executable, "-m", checker, *CHECKERS[checker], "flow.py"]
    env = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # Or it asks for its latest version.
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    errors = [line for line in run.stdout.splitlines() if " error: " in line]
    found = {int(line.partition("flow.py:")[2].partition(":")[0]) for line in errors}
    wrong = {number for number, line in enumerate(FLOW.splitlines(), 1) if "# Wrong." in line}
    assert found == wrong, run.stdout + run.stderr
