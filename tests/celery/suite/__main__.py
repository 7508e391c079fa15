"""Run Celery's integration tests on Redis, and then those that pass there on us.

With --quick, run only a sample, and only on us.
"""

import sys

from tests.celery.suite.differences import DIFFERENCES
from tests.celery.suite.running import run

# These are named, so that a new release of Celery cannot bring a slow or flaky case into CI.
QUICK = [
    "test_add_chord_to_chord",
    "test_chain_child_replaced_with_chain_middle",
    "test_chain_chord_chain_chord",
    "test_chain_on_error",
    "test_chord_header_child_replaced_with_chain_last",
    "test_chord_order",
    "test_complex_chain",
    "test_empty_header_chord",
    "test_error_propagates_to_chord_from_chain",
    "test_immutable_errback_called_by_chord_from_simple",
    "test_nested_group_chord_counting",
    "test_parallel_chords",
    "test_reapplying_frozen_chord_dispatches_body_again",
    "test_reject_with",
    "test_retry_switches",
    "test_second_order_replace",
    "test_stamping_example_canvas",
    "test_task_retried_headers",
]

if sys.argv[1:] == ["--quick"]:
    ours = run("moul", keywords=" or ".join(QUICK))
    wanted = [case for case, outcome in ours.items() if outcome != "skipped"]
else:
    wanted = [case for case, outcome in run("redis").items() if outcome == "passed"]
    ours = run("moul", wanted)
differing = [case for case in wanted if ours.get(case) != "passed"]

print(f"\nOf {len(wanted)} cases, {len(differing)} do not pass on us.")
for case in differing:
    print(f"{case}: {DIFFERENCES.get(case, 'NO REASON IS LISTED.')}")
sys.exit(not wanted or not DIFFERENCES.keys() >= set(differing))
