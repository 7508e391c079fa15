"""What a watch URL shows, and whom it refuses."""

from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import connection
from django.template import Context, Template
from django.test import Client
from django.utils import timezone

from django_moul import Debounce, Discard, InvalidJob, current_job, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.app.workers import echo
from tests.watch.support import parse_event

pytestmark = pytest.mark.django_db

EVENTS = {"Accept": "text/event-stream"}
urlpatterns = []  # For a site that lacks ours.


def test_it_shows_progress_and_chunks_and_the_result_only_if_asked(client):
    @worker
    def export(password):
        current_job().progress(1, 2, f"Signing in with {password}")
        current_job().stream({"token": "It"})
        return {"url": "/file?signature=abcdef"}

    job = export.enqueue("hunter2!")
    plain, with_result = job.watch_url(), job.watch_url(result=True)
    waiting = {"state": "available", "cancelled": False, "progress": None, "reset": False}
    waiting |= {"chunks": [], "cursor": 0, "more": False, "finished": False}
    assert client.get(with_result).json() == waiting

    drain()
    done = waiting | {"state": "completed", "chunks": [{"token": "It"}], "cursor": 1}
    done["progress"] = {"done": 1, "total": 2, "message": "Signing in with ********"}
    done["finished"] = True
    assert client.get(plain).json() == done
    assert client.get(with_result).json() == done | {"result": {"url": "/file?signature=abcdef"}}
    assert client.get(plain, {"cursor": 1}).json() == done | {"chunks": []}
    assert "no-store" in client.get(plain)["Cache-Control"]


def test_it_shows_no_argument_or_error(client):
    @worker
    def fail(name):
        raise Discard(f"No such customer as {name}.")

    url = fail.enqueue("Oolong").watch_url(result=True)
    drain()
    response = client.get(url)
    assert (response.json()["state"], response.json()["finished"]) == ("discarded", True)
    assert "Oolong" not in response.text and "customer" not in response.text


def test_it_shows_no_name_of_a_step(client):
    @worker
    def invite(name):
        current_job().run(f"mail {name}", echo.using(queue="unserved").prepare())

    url = invite.enqueue("Oolong").watch_url()
    drain(queues=["default"])
    assert client.get(url).json()["progress"] == {"done": 0, "total": 1, "message": ""}


def test_a_post_cancels_only_if_signed_for_that_and_needs_no_login(settings):
    settings.MIDDLEWARE = [
        *settings.MIDDLEWARE,
        "django.contrib.auth.middleware.LoginRequiredMiddleware",
    ]
    client, job, other = Client(enforce_csrf_checks=True), echo.enqueue(1), echo.enqueue(2)
    refused = client.post(job.watch_url())
    assert (refused.status_code, "not made for cancelling" in refused.text) == (403, True)
    url = job.watch_url(cancel=True)
    assert client.get(url).json()["state"] == "available"
    assert client.delete(url).status_code == 405
    assert client.post(url).json().items() >= {"state": "discarded", "cancelled": True}.items()
    assert Job.objects.get(state="available") == other


def test_an_altered_url_is_refused(client):
    url, other = echo.enqueue(1).watch_url(), echo.enqueue(2).watch_url(result=True)
    swapped = f"{other.rpartition(':')[0]}:{url.rpartition(':')[2]}"
    for altered in (url[:-1], f"{url}é", swapped, "/api/moul/watch/anything"):
        response = client.get(altered)
        assert (response.status_code, "altered" in response.text) == (403, True)


def test_it_lasts_a_day_unless_told_otherwise(client, clock):
    job = echo.enqueue(1)
    in_two_days = timezone.now() + timedelta(days=2)
    urls = [job.watch_url(expires=when) for when in (60, None, in_two_days)]
    for seconds, statuses in [(59, [200] * 3), (86_340, [410, 200, 200]), (2, [410, 410, 200])]:
        clock.tick(seconds)
        assert [client.get(url).status_code for url in urls] == statuses
    assert client.get(urls[0]).json() == {"detail": "This link has expired."}


def test_a_job_that_is_gone_is_not_mistaken_for_a_later_one_with_its_id(client):
    job = echo.using(id="report").enqueue(1)
    url = job.watch_url(cancel=True)
    job.delete()
    assert "gone" in client.get(url).json()["detail"]
    later = echo.using(id="report").enqueue(2)
    responses = [client.get(url), client.get(url, headers=EVENTS), client.post(url)]
    assert [response.status_code for response in responses] == [404] * 3
    assert client.get(later.watch_url()).json()["state"] == "available"


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("use_tz", [True, False])
def test_every_instance_of_a_job_gives_a_url_that_works(client, settings, use_tz, request):
    connection.close()  # The driver is told the time zone when it connects.
    request.addfinalizer(connection.close)
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Asia/Kolkata"

    @worker(unique=Debounce(60))
    def reindex(): ...

    jobs = [reindex.enqueue(), reindex.enqueue(), Job.objects.get()]
    assert [client.get(job.watch_url()).status_code for job in jobs] == [200] * 3


@pytest.mark.parametrize("cursor", ["x", "-1", "1.5", "9" * 30, "²"])
def test_a_bad_cursor_is_refused(client, cursor):
    response = client.get(echo.enqueue(1).watch_url(), {"cursor": cursor})
    assert (response.status_code, "cursor" in response.text) == (400, True)


@pytest.mark.parametrize("option", [{"result": "False"}, {"cancel": 1}, {"expires": 0}])
def test_a_bad_option_is_refused(option):
    with pytest.raises(InvalidJob, match=f"{next(iter(option))} must be"):
        echo.enqueue(1).watch_url(**option)


def test_a_site_without_the_urls_is_told_what_to_add(settings):
    settings.ROOT_URLCONF = __name__
    with pytest.raises(ImproperlyConfigured, match=r'include\("django_moul.urls"\)'):
        echo.enqueue(1).watch_url()


def test_under_wsgi_an_event_source_gets_one_event_at_a_time(client):
    job = echo.enqueue(1)
    url = job.watch_url()
    assert parse_event(client.get(url, headers=EVENTS).text) == ("0", client.get(url).json())
    job.cancel()
    last_id, update = parse_event(client.get(url, headers=EVENTS | {"Last-Event-ID": "0"}).text)
    assert update["finished"]
    assert client.get(url, headers=EVENTS | {"Last-Event-ID": last_id}).status_code == 204


def test_the_tag_escapes_its_label_and_needs_a_job():
    tag = Template("{% load moul %}{% job_progress job label=label %}")
    html = tag.render(Context({"job": echo.enqueue(1), "label": '"><b>'}))
    assert 'aria-label="&quot;&gt;&lt;b&gt;"' in html and "<button" not in html
    with pytest.raises(InvalidJob, match="needs a Job"):
        tag.render(Context({"job": "job_123"}))
