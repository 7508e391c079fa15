import pytest
from django.contrib.auth.models import Permission, User

from django_moul import periodic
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
def schedule():
    periodic(cron="0 6 * * *", args={"value": {"token": "hunter2"}})(echo)
    (declared,) = schedules.values()
    yield declared
    schedules.clear()
