import pytest
from django.db import connection
from prometheus_client.parser import text_string_to_metric_families

from django_moul import enqueue_many, pause
from django_moul.models import Job
from django_moul.testing import drain
from tests.app.workers import echo, fail, hold
from tests.events import reaches, record


def dead(queue="default"):
    job = fail.using(queue=queue, max_attempts=1).enqueue()
    with pytest.raises(ValueError, match="boom"):
        drain()
    return reaches(job, "discarded")


def listed(api, query=""):
    return [job["id"] for job in api("GET", f"default/records?{query}").json()["items"]]


def test_pages_run_from_the_newest(api):
    ids = enqueue_many(echo.using(id=f"j{n * 7 % 31}").prepare() for n in range(31))[::-1]
    page = api("GET", "default/records").json()
    assert page.items() > {"page": 1, "perPage": 30, "totalItems": 31, "totalPages": 2}.items()
    assert listed(api) + listed(api, "page=2") == ids
    assert listed(api, f"after={ids[9]}&perPage=5") == ids[10:15]
    assert listed(api, "page=999999999&perPage=500") == []
    assert api("GET", "default/records?perPage=501").json()["perPage"] == 500


def test_deep_paging_misses_no_job_enqueued_at_the_same_instant(api):
    enqueue_many(echo.using(id=name).prepare() for name in "abc")
    Job.objects.update(sequence=1)
    assert (listed(api), listed(api, "after=c")) == (["c", "b", "a"], ["b", "a"])


def test_filters(api):
    failed, tagged = dead(), echo.using(tags=["vip"]).enqueue()
    echo.using(queue="other", tags=["vip"]).enqueue()
    assert listed(api, "state=Discarded&tag=") == listed(api, f"worker={fail.name}") == [failed.id]
    assert listed(api, "tag=vip") == [tagged.id]


@pytest.mark.parametrize(
    "query",
    ["state=dead", "status=x", "page=0", "perPage=ten", "after=gone", "tag=%00", "tag=a&tag=b"],
)
def test_a_bad_query_is_refused_by_name(api, query):
    response = api("GET", f"default/records?{query}")
    assert (response.status_code, [*response.json()["fields"]]) == (400, [query.split("=")[0]])


def test_a_job_is_found_only_in_its_own_queue(api):
    job = echo.enqueue()
    for path in (
        f"other/records/{job.id}",
        f"default/records/{job.id.upper()}",
        "default/records/%00",
    ):
        assert api("GET", path).status_code == api("DELETE", path).status_code == 404
    assert api("GET", "no%20spaces/records").status_code == 400
    assert api("DELETE", f"default/records/{job.id}").status_code == 204
    assert not Job.objects.exists()


def test_retry_and_cancel_answer_with_the_job_or_a_conflict(api):
    path = f"default/records/{dead().id}"
    assert api("POST", f"{path}/cancel").status_code == 409
    job = api("POST", f"{path}/retry").json()
    assert (job["state"], job["attempt"], job["errors"][0]["message"]) == ("available", 0, "boom")
    assert api("POST", f"{path}/retry").status_code == 409
    assert api("POST", f"{path}/cancel/").json()["cancelled_at"]


def test_an_executing_job_cannot_be_deleted_and_its_node_is_counted(site, api):
    job = hold.enqueue()
    site.worker()
    reaches(job, "executing")
    assert api("DELETE", f"default/records/{job.id}").status_code == 409
    assert metrics(api)["moul_nodes",] == 1
    record("go")
    reaches(job, "completed")


def test_bulk_retry_takes_the_ids_or_else_all_that_nobody_cancelled(api):
    first, _, _, elsewhere, cancelled = dead(), dead(), dead(), dead("other"), echo.enqueue()
    cancelled.cancel()
    response = api("POST", "default/retry-jobs", {"ids": [first.id, elsewhere.id]})
    assert response.json() == {"success": True, "rows_affected": 1}
    response = api("POST", "default/retry-jobs")
    assert response.json() == {"success": True, "rows_affected": 2, "cancelled_left_out": 1}
    assert api("POST", "default/retry-jobs", {"ids": [cancelled.id]}).json()["rows_affected"] == 1


def test_a_malformed_bulk_retry_never_means_all(api):
    job, path = dead(), "default/retry-jobs"
    bodies = [{"ids": []}, {"ids": None}, {"ids": job.id}, {"ids": [1]}, {"id": [job.id]}]
    for body in [*bodies, [], None, " ", '{"ids": [', "\ufeff"]:
        assert api("POST", path, body).status_code == 400, body
    assert api("POST", f"{path}?worker=other").status_code == 400
    assert api("POST", path, "ids=a", "application/x-www-form-urlencoded").status_code == 415
    assert api("POST", path, headers={"Transfer-Encoding": "chunked"}).status_code == 411
    assert Job.objects.get().state == "discarded"


def test_atomic_requests_do_not_hold_a_transaction_around_a_call(
    transactional_db, api, monkeypatch
):
    def note(execute, *arguments):
        in_transaction.append(connection.in_atomic_block)
        return execute(*arguments)

    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    job, in_transaction = {"worker": echo.name, "id": "a"}, []
    assert api("POST", "q/records", job).status_code == 201
    assert api("POST", "q/records", [job | {"id": "b"}, job]).status_code == 409
    with connection.execute_wrapper(note):
        assert api("GET", "q/records").json()["totalItems"] == 1
    assert set(in_transaction) == {False}


def metrics(api):
    families = text_string_to_metric_families(api("GET", "metrics").content.decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_metrics_count_what_other_processes_did_even_after_jobs_are_deleted(site, api):
    enqueue_many([echo.prepare(), echo.prepare(), fail.using(max_attempts=1).prepare()])
    site.burst()
    Job.objects.filter(state="completed").delete()
    echo.using(queue="późno").enqueue()
    pause("późno")
    found = metrics(api)
    assert found["moul_attempts_total", "completed", "default", echo.name] == 2
    assert found["moul_attempts_total", "failed", "default", fail.name] == 1
    assert found["moul_run_seconds_count", "default", echo.name] == 2
    assert found["moul_wait_seconds_sum", "default", echo.name] > 0
    assert found["moul_jobs", "default", "discarded"] == found["moul_queue_paused", "późno"] == 1
    assert found["moul_oldest_wait_seconds", "późno"] > 0
    assert found["moul_nodes",] == found["moul_queue_served", "późno"] == 0
