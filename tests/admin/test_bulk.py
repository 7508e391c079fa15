"""Actions do what their page said, once, and to nothing else."""

from django.contrib.auth.models import Permission, User

from django_moul import current_job, enqueue_many, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.admin.jobs import bury, flaky, states
from tests.admin.pages import DEAD_LETTERS, JOBS, OVERVIEW, bulk, form_with, url_of, words
from tests.app.models import Note, Receipt
from tests.app.workers import echo


def ask(client, action, query=""):
    return client.post(JOBS + query, {"action": action, "select_across": 1, "index": 0})


def test_a_confirmation_counts_exactly_and_acts_on_no_other_job(admin_client):
    not_yet = echo.using(delay=60).enqueue("order 17")
    counted = bury("order 17", "order 17 again")
    others = bury("order 18")
    query = "?state=discarded&q=17"
    question = ask(admin_client, "delete_selected", query)
    assert "Delete 2 jobs?" in words(question)
    not_yet.cancel()
    others += [not_yet, *bury("order 17, later")]
    done = admin_client.post(JOBS + query, form_with(question, "Yes, delete"), follow=True)
    assert "Deleted 2 jobs." in words(done)
    assert states(*counted, *others) == [None] * 2 + ["discarded"] * 3


def test_a_counted_job_that_has_left_the_filters_state_is_spared(admin_client):
    dead, revived = bury("a", "b")
    question = ask(admin_client, "delete_selected", "?state=discarded")
    revived.retry()
    admin_client.post(f"{JOBS}?state=discarded", form_with(question, "Yes, delete"))
    assert states(dead, revived) == [None, "available"]


def test_a_malformed_search_acts_on_nothing(admin_client):
    job = echo.enqueue()
    page = admin_client.post(f"{JOBS}?q=order%3D", bulk("delete_selected", job, select_across=1))
    assert "needs a name and a value" in words(page)
    assert states(job) == ["available"]


def test_a_cascade_is_announced_and_needs_its_own_permission(staff):
    client, job = staff("view_job", "delete_job"), echo.enqueue()
    Note.objects.create(job=job)
    for url, form in (JOBS, bulk("delete_selected", job)), (url_of(job, "delete"), {}):
        assert "may not delete them: Note" in words(client.post(url, form))
    assert client.delete(f"/api/moul/default/records/{job.id}").status_code == 403
    assert Note.objects.exists()
    User.objects.get().user_permissions.add(Permission.objects.get(codename="delete_note"))
    assert "deleted too: Notes: 1" in words(client.get(url_of(job, "delete")))
    question = ask(client, "delete_selected")
    assert "deleted too: Notes: 1" in words(question)
    client.post(JOBS, form_with(question, "Yes, delete"))
    assert not Note.objects.exists() and not Job.objects.exists()


def test_one_protected_job_stops_a_deletion_before_it_begins(admin_client):
    *_, last = enqueue_many(echo.prepare() for _ in range(1001))
    question = ask(admin_client, "delete_selected")
    Receipt.objects.create(job_id=last)
    job = Job.objects.get(pk=last)
    for page in (
        admin_client.post(JOBS, form_with(question, "Yes, delete")),
        admin_client.post(url_of(job, "delete")),
    ):
        assert "Protected objects refer to" in words(page) and "Receipt" in words(page)
    assert admin_client.delete(f"/api/moul/default/records/{last}").status_code == 409
    assert Job.objects.count() == 1001


def test_a_form_sent_twice_acts_once_and_answers_alike(admin_client, schedule):
    def send_twice(url, form, between=lambda: None):
        admin_client.post(url, form, follow=True)
        between()
        return words(admin_client.post(url, form, follow=True))

    def fail_again():
        Job.objects.update(max_attempts=1)
        drain(raise_errors=False)

    first, second = bury("host 1", "host 2")
    form = form_with(admin_client.get(DEAD_LETTERS), "Retry these")
    assert "Retried 2 jobs." in send_twice(DEAD_LETTERS, form, fail_again)
    form = form_with(admin_client.get(url_of(first)), "Retry")
    assert "Retried the job." in send_twice(url_of(first), form, fail_again)
    assert states(first, second) == ["discarded"] * 2
    form = form_with(admin_client.get(url_of(first, "delete")), "Yes, delete")
    assert "Deleted the job." in send_twice(url_of(first, "delete"), form)
    form = form_with(ask(admin_client, "delete_selected"), "Yes, delete")
    assert "Deleted 1 job." in send_twice(JOBS, form)
    assert "Enqueued" in send_twice(OVERVIEW, form_with(admin_client.get(OVERVIEW), "Run now"))
    assert Job.objects.count() == 1
    admin_client.post(OVERVIEW, form_with(admin_client.get(OVERVIEW), "Run now"))
    assert Job.objects.count() == 2


def test_retry_hurries_jobs_that_are_backing_off_and_enters_their_history(admin_client):
    failed = [flaky.enqueue(), flaky.enqueue()]
    later = echo.using(delay=3600).enqueue()
    drain(raise_errors=False)
    question = ask(admin_client, "retry")
    assert "Retry 2 jobs?" in words(question) and "Leaves out 1 job" in words(question)
    admin_client.post(JOBS, form_with(question, "Yes, retry"))
    assert states(*failed, later) == ["available", "available", "scheduled"]
    assert "Retried the job" in words(admin_client.get(url_of(failed[0], "history")))
    assert "Retried" not in words(admin_client.get(url_of(later, "history")))


def test_retrying_a_job_whose_failure_was_compensated_warns_first(admin_client):
    (job,) = bury("declined")
    echo.using(after=job, when="discarded").enqueue("refund")
    drain()
    for url, form in [
        (JOBS, {"action": "retry", "_selected_action": job.id}),
        (DEAD_LETTERS, form_with(admin_client.get(DEAD_LETTERS), "Retry these")),
        (url_of(job), {"action": "retry"}),
    ]:
        question = admin_client.post(url, form)
        assert "already set off another job" in words(question)
    assert states(job) == ["discarded"]
    admin_client.post(url_of(job), form_with(question, "Yes, retry"))
    assert states(job) == ["available"]


def test_a_stored_cause_with_a_carriage_return_can_be_retried(admin_client):
    (job,) = bury("boom")
    Job.objects.update(cause="OSError: 100%0A\rsaid no", raised_in=None)
    admin_client.post(DEAD_LETTERS, form_with(admin_client.get(DEAD_LETTERS), "Retry these"))
    assert states(job) == ["available"]


@worker
def family():
    current_job().run_many("parts", [echo.using(delay=60).prepare()] * 2)


def test_an_action_that_reaches_other_jobs_says_so_first(admin_client):
    parent = family.enqueue()
    later = echo.using(after=parent).enqueue()
    drain()
    child = Job.objects.search(f"parent:{parent.id}").first()
    for job, verb, told in [
        (parent, "cancel", "cancelled too, with theirs, unless others share them: 2"),
        (
            parent,
            "cancel",
            f"Later jobs that will be held up until a retry: 1 {echo.name} {later.id}",
        ),
        (child, "cancel", f"Parents that will be held up until a retry: 1 {family.name}"),
        (parent, "delete", "Unfinished children that will go on without a parent: 2"),
        (parent, "delete", "Later jobs that will be discarded: 1"),
        (child, "delete", f"Parents that will be discarded: 1 {family.name} {parent.id}"),
    ]:
        if verb == "delete":
            own_page = admin_client.get(url_of(job, "delete"))
        else:
            own_page = admin_client.post(url_of(job), {"action": verb})
        form = {"action": verb.replace("delete", "delete_selected"), "_selected_action": job.id}
        assert told in words(own_page) and told in words(admin_client.post(JOBS, form))
    assert states(parent, child) == ["waiting", "scheduled"]
    parent.cancel()
    question = admin_client.post(url_of(parent), {"action": "retry"})
    assert "Cancelled children that will be retried too: 2" in words(question)
