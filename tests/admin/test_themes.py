"""Every page under the admin themes that most sites use, each in a server of its own."""

import socket
from contextlib import suppress

import pytest
from django.conf import settings

from django_moul.testing import drain
from tests.admin.browser import logged_in, press, refresh
from tests.admin.jobs import bury, states
from tests.admin.pages import DEAD_LETTERS, JOBS, OVERVIEW, SCHEDULES, url_of
from tests.admin.test_flows import parent, review
from tests.app.workers import echo
from tests.events import until

pytestmark = pytest.mark.browser


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@pytest.mark.on("sqlite")
@pytest.mark.parametrize("theme", ["unfold", "jazzmin", "grappelli"])
def test_every_page_opens_and_its_scripts_work(theme, site, admin_user, monkeypatch):
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    site.python(
        *("-m", "django", "runserver", f"127.0.0.1:{port}", "--noreload"),
        INSTALLED_APPS=[theme, *settings.INSTALLED_APPS],
        ROOT_URLCONF="tests.admin.grappelli_urls" if theme == "grappelli" else "testproject.urls",
        WSGI_APPLICATION=None,  # The shop's would start a worker.
        JAZZMIN_SETTINGS={"use_google_fonts_cdn": False},
    )
    flow, family = review.enqueue(), parent.enqueue(2, bad=1)
    (dead,) = bury("boom")
    schedule = echo.schedule("report", cron="@daily")
    until(lambda: is_listening(port))

    with logged_in(f"http://127.0.0.1:{port}", admin_user) as page:
        page.clock.install()
        urls = [OVERVIEW, JOBS, DEAD_LETTERS, SCHEDULES, f"{SCHEDULES}?edit={schedule.id}"]
        urls += [url_of(family), url_of(family, "delete"), url_of(dead, "history"), url_of(flow)]
        for url in urls:
            response = page.goto(url)
            assert response.ok and f"/static/{theme}/" in response.text(), url
        press(page, "Emit an event…")
        page.get_by_label("Value").wait_for()

        page.goto(f"{JOBS}?q={dead.id}")
        page.get_by_label("Select this page").check()
        page.select_option("[name=action]", "retry")
        press(page, "Go")
        page.get_by_text("Retried 1 job.").wait_for()
        assert states(dead) == ["available"]
        page.goto(url_of(dead))
        drain(raise_errors=False)
        refresh(page)
        page.get_by_role("button", name="Retry").wait_for()
