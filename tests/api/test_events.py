import pytest

from django_moul.models import Event
from django_moul.testing import drain
from tests.api.test_access import user_with
from tests.flows.test_events import listen, tenant


def test_an_event_resumes_a_flow_and_is_safe_to_repeat(api):
    job = listen.enqueue(["approved:7"])
    drain()
    body = {"name": "approved:7", "value": {"by": "ann"}, "id": "evt_1"}
    first, second = (api("POST", "events", body) for _ in range(2))
    assert (first.status_code, first.json()) == (201, {"stored": True})
    assert (second.status_code, second.json()) == (200, {"stored": False})
    drain()
    assert job.get_result() == [{"by": "ann"}]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "must be an event's JSON object"),
        ([{"name": "go"}], "must be an event's JSON object"),
        ({}, "An event needs name"),
        ({"name": None}, "An event needs name"),
        ({"name": 5}, "name must be a name"),
        ({"name": "go", "vaule": 1}, "Did you mean 'value'?"),
        ({"name": "go", "id": True}, "id must be"),
        ({"name": "go", "scope": 5}, "scope must be text"),
        ({"name": "go", "value": "x" * 2**20}, "larger than 1 MiB"),
    ],
)
def test_a_bad_event_is_refused(api, body, message):
    response = api("POST", "events", body)
    assert response.status_code == 400
    assert message in response.json()["message"]
    assert not Event.objects.exists()


@pytest.mark.parametrize(
    ("held", "status"), [(["emit_events"], 201), (["add_job", "change_job"], 403)]
)
def test_emitting_has_a_permission_of_its_own(db, held, status):
    assert user_with(*held)("POST", "events", {"name": "go"}).status_code == status


def test_only_the_admin_key_may_choose_a_scope(api, settings):
    settings.MOUL = settings.MOUL | {"MIDDLEWARE": ["tests.flows.test_events.in_tenant"]}
    user = user_with("emit_events")
    token = tenant.set("acme")
    assert user("POST", "events", {"name": "go", "scope": "globex"}).status_code == 403
    assert user("POST", "events", {"name": "go"}).status_code == 201
    assert api("POST", "events", {"name": "go", "scope": "globex"}).status_code == 201
    tenant.reset(token)
    assert [event.scope for event in Event.objects.order_by("id")] == ["acme", "globex"]
