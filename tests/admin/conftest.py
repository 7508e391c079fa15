import pytest
from django.contrib.auth.models import Permission, User
from pytest_django.live_server_helper import LiveServer

from django_moul import periodic
from tests.admin import browser
from tests.app.workers import echo
from tests.internals import schedules


@pytest.fixture
def staff(db, client):
    """Logs in a member of staff who has just these permissions."""

    def log_in(*permissions):
        user = User.objects.create_user("operator", is_staff=True)
        user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
        client.force_login(user)
        return client

    return log_in


@pytest.fixture
def schedule(own_schedules):
    periodic(cron="0 6 * * *", args={"value": {"token": "hunter2"}})(echo)
    (declared,) = schedules.values()
    return declared


@pytest.fixture
def page(site, settings, admin_user, monkeypatch):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{browser.__name__}.strict_policy"]
    settings.ALLOWED_HOSTS = ["127.0.0.1"]
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")  # Playwright runs a loop on this thread.
    server = LiveServer("127.0.0.1")
    try:
        with browser.logged_in(server.url, admin_user) as page:
            yield page
    finally:
        server.stop()
