"""`background_action`, as `tests/app/admin.py` uses it."""

import re
from datetime import timedelta

import pytest

from django_moul import InvalidJob, worker
from django_moul.admin import background_action
from django_moul.models import Job, Selection
from django_moul.testing import drain
from tests.app.models import Item, Ticket
from tests.app.workers import visit, visit_ticket

ITEMS = "/admin/app/item/"
TICKETS = "/admin/app/ticket/"


def act(client, page, action, rows, **form):
    form |= {"action": action.name, "_selected_action": [row.pk for row in rows]}
    return client.post(page, form, follow=True).text


def test_each_selected_row_gets_a_job_under_a_parent_that_the_message_links_to(staff):
    client = staff("change_item", "view_job")
    first, gone, last, _ = [Item.objects.create() for _ in range(4)]
    assert ">Visit</option>" in client.get(ITEMS).text
    page = act(client, ITEMS, visit, [first, gone, last])
    link = re.search(r'Working on 3 items in the background\. <a href="(.*?)"', page)[1]
    parent = Job.objects.get()
    assert parent.id in link and client.get(link).status_code == 200
    gone.delete()
    drain(queues=["visits"], raise_errors=False)
    assert list(Item.objects.order_by("pk").values_list("visits", flat=True)) == [1, 1, 0]
    assert Job.objects.tagged("admin").count() == 3
    parent.refresh_from_db()
    assert parent.result == {"completed": 2, "discarded": 1}
    assert (parent.progress["done"], parent.progress["total"]) == (3, 3)


def test_select_all_takes_the_filtered_rows_of_that_moment(staff):
    client = staff("change_ticket")
    tickets = [Ticket.objects.create(visits=visits) for visits in (0, 0, 0, 5)]
    assert ">Punch</option>" in client.get(TICKETS).text
    page = act(client, f"{TICKETS}?visits=0", visit_ticket, tickets[:1], select_across=1)
    assert "Working on 3 tickets" in page
    assert "Follow the progress" not in page  # This user may not see jobs.
    Ticket.objects.create()
    drain()
    assert sorted(Ticket.objects.values_list("visits", flat=True)) == [0, 1, 1, 1, 5]


def test_it_needs_the_permission_to_change(staff):
    act(staff("view_item"), ITEMS, visit, [Item.objects.create()])
    assert not Job.objects.exists()


def test_a_worker_for_another_model_is_refused_on_the_page(admin_client):
    page = act(admin_client, TICKETS, visit, [Ticket.objects.create()])
    assert "instance of app.Ticket, not of app.Item" in page
    assert not Job.objects.exists()


def test_a_selection_lasts_as_long_as_its_job(admin_client):
    item = Item.objects.create()
    act(admin_client, ITEMS, visit, [item])
    deleted = Job.objects.get()
    act(admin_client, ITEMS, visit, [item])
    Job.objects.filter(pk=deleted.pk).delete()
    Selection.objects.update(created_at=deleted.inserted_at - timedelta(days=30))
    act(admin_client, ITEMS, visit, [item])
    assert Selection.objects.count() == 2
    drain()
    assert Item.objects.get().visits == 2


def test_a_worker_that_cannot_take_one_row_is_refused_where_it_is_listed():
    def by_key(item_id: int): ...
    def several(items: list[Item]): ...
    def with_more(item: Item, reason: str): ...

    for function in by_key, several, with_more:
        with pytest.raises(InvalidJob, match="first parameter must be annotated with a model"):
            background_action(worker(function))
    with pytest.raises(InvalidJob, match="takes a @worker"):
        background_action(by_key)
    with pytest.raises(InvalidJob, match="this id cannot apply"):
        background_action(visit.using(id="one"))
