"""Run Celery's integration tests on Redis, and then those that pass there on us.

With --quick, run only a sample of the canvas's tests, and only on us.
"""

import sys

from tests.celery.suite.differences import DIFFERENCES
from tests.celery.suite.running import run

SAMPLED = [f"test_canvas.py::test_{kind}" for kind in ("chain", "group", "chord")]
# With a worker in another process, these do not pass on Redis either.
NOT_ON_REDIS = "not allow_error_cb_on_chord_header and not rabbitmq"

if sys.argv[1:] == ["--quick"]:
    ours = run("moul", SAMPLED, part="0/8", keywords=NOT_ON_REDIS)
    wanted = [case for case, outcome in ours.items() if outcome != "skipped"]
else:
    wanted = [case for case, outcome in run("redis").items() if outcome == "passed"]
    ours = run("moul", wanted)
differing = [case for case in wanted if ours.get(case) != "passed"]

print(f"\nOf {len(wanted)} cases, {len(differing)} do not pass on us.")
for case in differing:
    print(f"{case}: {DIFFERENCES.get(case, 'NO REASON IS LISTED.')}")
sys.exit(not wanted or not DIFFERENCES.keys() >= set(differing))
