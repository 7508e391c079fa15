from base64 import b64encode

import pytest
from django.contrib.auth.models import Permission, User

from django_moul.models import Job
from tests.api.conftest import KEY, Api
from tests.app.workers import echo, fail

CALLS = [
    ("view_job", "GET", "default/records"),
    ("view_job", "HEAD", "default/records"),
    ("view_job", "GET", "default/records/one"),
    ("view_job", "GET", "metrics"),
    ("add_job", "POST", "default/records"),
    ("change_job", "POST", "default/records/one/cancel"),
    ("change_job", "POST", "default/records/one/retry"),
    ("change_job", "POST", "default/retry-jobs"),
    ("delete_job", "DELETE", "default/records/one"),
]


@pytest.fixture(autouse=True)
def job(db, settings):
    settings.MOUL = settings.MOUL | {"API_WORKERS": [echo.name]}
    return echo.using(id="one").enqueue()


def user_with(*permissions):
    user = User.objects.create_user("ann", password="secret")
    user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
    return Api(headers={"Authorization": f"Basic {b64encode(b'ann:secret').decode()}"})


def statuses(api):
    body = {"default/records": {"worker": echo.name}}
    return [api(method, path, body.get(path, b"")).status_code for _, method, path in CALLS]


@pytest.mark.parametrize("key", [None, "", "wrong", KEY.upper(), KEY + "é"])
def test_without_the_right_key_everything_is_closed(key):
    assert set(statuses(Api(headers={} if key is None else {"X-Admin-Key": key}))) == {401}
    assert Job.objects.get().state == "available"


@pytest.mark.parametrize("moul", [{}, {"ADMIN_KEY": ""}, {"ADMIN_KEY": None}])
def test_with_no_key_set_none_is_accepted(settings, moul):
    settings.MOUL = moul
    for key in "", "None":
        assert set(statuses(Api(headers={"X-Admin-Key": key}))) == {401}


@pytest.mark.parametrize("held", ["none", "view_job", "add_job", "change_job", "delete_job"])
def test_each_permission_opens_its_own_calls_only(held):
    found = [status if status >= 300 else "ok" for status in statuses(user_with(held))]
    assert found == ["ok" if needed == held else 403 for needed, _, _ in CALLS]


def test_a_user_enqueues_only_listed_workers_and_learns_of_no_others():
    api = user_with("add_job")
    for body in [{"worker": echo.name}, {"worker": fail.name}], {"worker": "SendEmail"}:
        response = api("POST", "default/records", body)
        assert response.status_code == 403
        assert "API_WORKERS" in response.json()["message"]
        assert "Notification" not in response.json()["message"]
    assert Job.objects.count() == 1


def test_a_user_cannot_set_the_meta_that_middleware_trusts(api, settings):
    user, body = user_with("add_job"), {"worker": echo.name, "meta": {"tenant": "other"}}
    assert user("POST", "default/records", body).status_code == 201
    settings.MOUL = settings.MOUL | {"MIDDLEWARE": ["contextlib.nullcontext"]}
    assert user("POST", "default/records", body).status_code == 403
    assert api("POST", "default/records", body).status_code == 201


def test_a_session_needs_its_csrf_token(admin_user):
    api, token, body = Api(enforce_csrf_checks=True), "t" * 32, {"worker": echo.name}
    api.force_login(admin_user)
    api.cookies["csrftoken"] = token
    assert api("POST", "q/records", body).status_code == 403
    assert api("POST", "q/records", body, headers={"X-CSRFToken": token}).status_code == 201


def test_a_site_wide_cache_keeps_no_answer(api, settings):
    cache = "django.middleware.cache.%sCacheMiddleware"
    settings.MIDDLEWARE = [cache % "Update", *settings.MIDDLEWARE, cache % "FetchFrom"]
    assert api("GET", "default/records").status_code == 200
    assert Api()("GET", "default/records").status_code == 401


def call_on_an_opinionated_host():
    api = Api(headers={"X-Admin-Key": KEY, "Accept": "text/html", "Host": "localhost"})
    assert Api(headers={"Host": "localhost"})("GET", "q/records").json()["message"]
    assert api("POST", "q/records", {"worker": echo.name}).status_code == 201
    assert api("GET", "q/records").json()["totalItems"] == 1


def test_the_hosts_rest_framework_defaults_change_nothing(site):
    host = {
        "DEFAULT_AUTHENTICATION_CLASSES": [],
        "DEFAULT_PERMISSION_CLASSES": ["rest_framework.permissions.IsAdminUser"],
        "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.BrowsableAPIRenderer"],
        "DEFAULT_PARSER_CLASSES": ["rest_framework.parsers.FormParser"],
        "DEFAULT_PAGINATION_CLASS": "rest_framework.pagination.CursorPagination",
        "DEFAULT_VERSIONING_CLASS": "rest_framework.versioning.NamespaceVersioning",
        "ALLOWED_VERSIONS": ["v1"],
        "DEFAULT_THROTTLE_CLASSES": ["rest_framework.throttling.AnonRateThrottle"],
        "DEFAULT_THROTTLE_RATES": {"anon": "1/day"},
        "UNAUTHENTICATED_USER": None,
    }
    process = site.call(call_on_an_opinionated_host, REST_FRAMEWORK=host)
    assert process.wait(60) == 0, process.output
