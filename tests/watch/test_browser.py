"""A user in Chromium, on a real web server with a real worker."""

import shutil
import signal

import pytest
from django.db import connections

from django_moul.models import Job
from testproject.shop.models import Product
from tests.app.workers import echo
from tests.events import reaches, record
from tests.watch.jobs import recite
from tests.watch.support import IMPORTS, free_port, serve

pytestmark = pytest.mark.browser


@pytest.fixture(params=["runserver", "uvicorn"])
def page(request, site, tmp_path, monkeypatch):
    from playwright.sync_api import sync_playwright

    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")  # Playwright runs a loop on this thread.
    port, errors = free_port(), []
    settings = {"ROOT_URLCONF": "tests.watch.urls", "MEDIA_ROOT": str(tmp_path)}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(base_url=f"http://127.0.0.1:{port}")
        page.on("pageerror", lambda error: errors.append(error))
        page.start_server = lambda: serve(site, request.param, port, **settings)
        page.server = page.start_server()
        yield page
        connections.close_all()  # Under Playwright's loop, this thread has connections of its own.
    assert not errors


def shows(locator, text):
    from playwright.sync_api import expect

    expect(locator).to_have_text(text, timeout=30_000)


def test_the_shops_export_shows_progress_can_be_cancelled_and_offers_its_file(page, site, tmp_path):
    Product.objects.bulk_create(Product(name=f"Tea {n:03}", cents=450) for n in range(200))
    status = page.locator("moul-progress").get_by_role("status")
    page.goto("/")
    page.get_by_role("button", name="Export").click()
    shows(status, "Waiting")
    site.worker(MEDIA_ROOT=str(tmp_path))
    page.wait_for_selector("progress[max='200']:not([value='0'])")
    assert page.get_by_role("progressbar", name="Export").is_visible()
    assert status.inner_text().startswith("Exporting Tea")
    page.get_by_role("button", name="Cancel").click()
    shows(status, "Cancelled")
    assert Job.objects.get(worker__endswith="export_prices").cancelled_at
    assert page.get_by_role("link", name="Download").count() == 0

    Product.objects.filter(name__gt="Tea 001").delete()
    page.goto("/")
    page.get_by_role("button", name="Export").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.path().read_text() == "Tea 000,$4.50,100\nTea 001,$4.50,100\n"
    shows(status, "Done")


def test_a_stream_reads_right_through_a_killed_worker_and_a_dropped_connection(page, site):
    worker = site.worker(MOUL=IMPORTS)
    job = recite.enqueue()
    page.goto(f"/show/{job.id}")
    page.evaluate("() => { window.resets = 0; addEventListener('moul:reset', () => resets++) }")
    answer = page.locator("#answer")
    record("allowed", word="one ")
    record("allowed", word="two ")
    shows(answer, "Counting: one two")

    for node in worker.nodes:
        node.send_signal(signal.SIGKILL)
    page.wait_for_function("resets === 1", timeout=60_000)
    record("allowed", word="three ")
    shows(answer, "Counting: one two three")

    page.server.signal_all(signal.SIGKILL)
    record("allowed", word="<b>four</b>")
    assert reaches(job, "completed").attempt == 2
    page.start_server()
    shows(page.get_by_role("status"), "Done")
    shows(answer, "Counting: one two three <b>four</b>")
    assert page.evaluate("resets") == 1


def test_more_bars_than_a_browser_has_connections_all_follow_their_jobs(page):
    gone, *others = jobs = [echo.enqueue(number) for number in range(9)]
    page.goto(f"/show/{','.join(job.id for job in jobs)}")
    shows(page.get_by_role("status"), ["Waiting"] * 9)
    gone.delete()
    shows(
        page.locator("[data-phase=error]"),
        "This job is gone: it was deleted, or is no longer kept.",
    )
    for job in others:
        job.cancel()
    shows(page.locator("[data-phase=cancelled]"), ["Cancelled"] * 8)
