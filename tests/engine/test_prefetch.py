import pytest

from tests.internals import Crowding, Ending, Outcome, Prefetch


def after(run_seconds, claims=20):
    prefetch = Prefetch(Crowding(slots=10))
    prefetch.note_outcomes([Outcome(None, Ending.COMPLETED, ran=ran) for ran in run_seconds])
    for _ in range(claims):
        prefetch.note_claim(needs_slot=False)
    return prefetch


@pytest.mark.parametrize(
    ("run_seconds", "claims", "ahead"),
    [
        ([], 20, 0),
        ([1], 20, 0),
        ([0.02], 20, 10),
        ([0.001], 20, 200),
        ([0], 20, 2000),
        ([0], 3, 7),
        ([0, 0, 0, 4], 20, 0),
    ],
)
def test_only_jobs_that_will_start_in_a_moment_are_claimed_ahead(run_seconds, claims, ahead):
    assert after(run_seconds, claims).ahead == ahead


def test_a_job_that_was_handed_back_or_needs_a_slot_ends_it():
    handed_back, held_up = after([0]), after([0])
    handed_back.note_outcomes([Outcome(None, Ending.UNSTARTED)])
    held_up.note_claim(needs_slot=True)
    assert handed_back.ahead == held_up.ahead == 0
