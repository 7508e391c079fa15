from datetime import timedelta
from uuid import uuid4

import pytest

from django_moul import emit
from django_moul.models import Job
from django_moul.testing import drain
from testproject.shop import partners
from testproject.shop.models import Order, Product
from testproject.shop.workers import cancel_order, refresh_prices, ship


@pytest.fixture
def tea(db, monkeypatch):
    monkeypatch.setattr(partners, "LATENCY", 0)
    return Product.objects.create(name="Sencha", cents=950, grams=100, stock=1)


@pytest.fixture
def refunds(monkeypatch):
    keys = []
    monkeypatch.setattr(partners, "refund", lambda idempotency_key: keys.append(idempotency_key))
    return keys


def form_for(product, card="valid"):
    return {"token": uuid4(), "product": product.pk, "email": "ann@example.com", "card": card}


def start_order(client, product, card="valid"):
    """Returns the order's flow."""
    assert "is placed" in client.post("/orders/", form_for(product, card), follow=True).text
    return Job.objects.get(pk=Order.objects.get().job_id)


def decide(admin_client, button):
    url = f"/admin/shop/order/{Order.objects.get().pk}/change/"
    return admin_client.post(url, {button: ""}, follow=True).text


def status_and_stock():
    return Order.objects.values_list("status", "product__stock").get()


def unfinished():
    return list(Job.objects.exclude(state__in=["completed", "discarded"]))


def test_an_approved_order_is_shipped_and_the_first_decision_stands(admin_client, tea, mailoutbox):
    start_order(admin_client, tea)
    drain()
    assert status_and_stock() == ("paid", 0)
    assert "is approved" in decide(admin_client, "approve")
    assert "not waiting for a decision" in decide(admin_client, "refuse")
    drain(advance=timedelta(days=8))
    assert status_and_stock() == ("shipped", 0)
    assert [mail.subject for mail in mailoutbox] == ["Order shipped", "Survey"]
    assert not unfinished()


@pytest.mark.parametrize("ending", ["refused", "ignored", "cancelled", "declined"])
def test_an_order_that_fails_is_undone_for_good(admin_client, tea, refunds, mailoutbox, ending):
    flow = start_order(admin_client, tea, "declined" if ending == "declined" else "valid")
    drain(raise_errors=False)
    if ending == "refused":
        decide(admin_client, "refuse")
    elif ending == "cancelled":
        decide(admin_client, "approve")
        flow.cancel()
    undone = ("cancelled" if ending == "declined" else "refunded", 1)
    for _ in range(2):
        drain(advance=timedelta(days=2), raise_errors=False)
        assert (status_and_stock(), refunds, mailoutbox, unfinished()) == (
            undone,
            [flow.id],
            [],
            [],
        )
        Order.objects.update(card="valid")
        assert flow.retry()


@pytest.mark.parametrize(
    "event, button, status", [("approved", "refuse", "refunded"), ("refused", "approve", "shipped")]
)
def test_what_the_page_says_is_decided_outranks_an_event(admin_client, tea, event, button, status):
    start_order(admin_client, tea)
    drain()
    emit(f"{event}:{Order.objects.get().pk}")
    assert f"is {button}d" in decide(admin_client, button)
    drain(raise_errors=False)
    assert Order.objects.get().status == status


def test_an_order_cancelled_while_it_is_charged_is_refunded(client, tea, refunds, monkeypatch):
    flow = start_order(client, tea)

    def cancel_meanwhile(*args, **kwargs):
        Order.objects.update(status="cancelled")

    monkeypatch.setattr(partners, "charge", cancel_meanwhile)
    drain(raise_errors=False)
    assert (Order.objects.get().status, refunds) == ("cancelled", [flow.id])


@pytest.mark.parametrize(
    "first, second, outcome",
    [(ship, cancel_order, ("shipped", 0)), (cancel_order, ship, ("refunded", 1))],
)
def test_an_order_is_never_both_shipped_and_refunded(client, tea, first, second, outcome):
    start_order(client, tea)
    drain()
    Order.objects.update(status="approved")
    for handler in first, second:
        handler.enqueue(Order.objects.get().pk)
        drain()
    assert status_and_stock() == outcome


def test_a_double_click_is_one_order_and_the_last_item_is_sold_once(client, tea):
    form = form_for(tea)
    for _ in range(2):
        assert "is placed" in client.post("/orders/", form, follow=True).text
    assert "Sencha is sold out" in client.post("/orders/", form_for(tea)).text
    assert status_and_stock() == ("placed", 0)
    assert Job.objects.filter(worker__endswith=".fulfil").count() == 1


def test_retrying_a_dead_shipment_resumes_the_flow(admin_client, tea, mailoutbox):
    Product.objects.update(grams=None)
    start_order(admin_client, tea)
    drain()
    decide(admin_client, "approve")
    drain(advance=60, raise_errors=False)
    Product.objects.update(grams=900)
    assert Job.objects.filter(worker=ship.name).retry() == 1
    drain()
    assert (status_and_stock(), len(mailoutbox)) == (("shipped", 0), 1)


def test_only_a_valid_address_gets_a_welcome_mail_and_only_once(client, tea, mailoutbox):
    assert b"valid email" in client.post("/subscribe/", {"address": "ann"}).content
    for address in "ann@example.com", "ann@example.com", " Ann@Example.com":
        assert "is subscribed" in client.post("/subscribe/", {"address": address}, follow=True).text
    drain()
    assert [mail.to for mail in mailoutbox] == [["ann@example.com"]]


def test_prices_are_refreshed_by_an_async_job(tea):
    job = refresh_prices.enqueue()
    drain()
    assert job.get_result() == 1
