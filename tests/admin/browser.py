"""Chromium, logged in to a site that has a strict Content Security Policy."""

import shutil
from contextlib import contextmanager

REFRESH_MS = 5000


def strict_policy(get_response):
    def middleware(request):
        response = get_response(request)
        response["Content-Security-Policy"] = "default-src 'self'"
        return response

    return middleware


@contextmanager
def logged_in(url, user):
    """A page on which no script may fail, and the policy may block nothing."""
    from playwright.sync_api import sync_playwright

    complaints = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(base_url=url)
        page.set_default_timeout(20_000)
        page.goto("/admin/")
        page.fill("[name=username]", user.username)
        page.fill("[name=password]", "password")
        with page.expect_navigation():
            page.press("[name=password]", "Enter")
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(f"Uncaught {error}"))
        yield page
    assert not [text for text in complaints if "Security Policy" in text or "Uncaught" in text]


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def refresh(page):
    """Let a page whose clock is installed fetch its figures again."""
    page.wait_for_load_state()
    page.mouse.move(0, 0)
    page.clock.run_for(REFRESH_MS)


def overflows(page):
    return page.evaluate(
        """[document.documentElement, ...document.querySelectorAll("section.module")]
        .some((box) => box.scrollWidth > box.clientWidth)"""
    )
