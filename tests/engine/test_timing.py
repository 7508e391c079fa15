import pytest

from tests.internals import NOTIFIED_POLL_SECONDS, timing


@pytest.mark.parametrize("lease", [1, 2, 30, 3600])
def test_the_deadlines_keep_their_order(lease):
    t = timing.for_lease(lease)
    # Each step of giving up a lease is noticed before the next is due.
    assert t.interrupt_margin > t.exit_margin + t.check_every
    assert t.exit_margin > t.kill_margin > t.check_every
    # Several renewals in a row can fail before a job is interrupted.
    assert 4 * t.renew_every < t.lease - t.interrupt_margin
    assert t.retry_renewal_within < t.renew_every < t.cut_off_after < t.lease - t.interrupt_margin
    # A wait for a row or a connection ends before the node is replaced.
    assert t.row_wait <= t.connection_wait <= t.idle_session < t.replace_after
    # An idle node is not taken for stalled, and a stalled one shows as such before it is replaced.
    assert NOTIFIED_POLL_SECONDS < t.stalled_after < t.replace_after < t.hung_after


def test_a_stop_ends_within_the_five_seconds_that_the_docs_ask_for():
    assert timing.LAST_CALL_SECONDS + timing.LAST_HOOKS_SECONDS + timing.LAST_RELEASE_SECONDS < 5
