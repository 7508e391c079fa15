from datetime import timedelta

import pytest
from django.utils import timezone
from freezegun import freeze_time

from django_moul.models import Job
from django_moul.testing import drain
from testproject.shop import partners
from testproject.shop.models import Order, Product
from testproject.shop.workers import refresh_prices


@pytest.fixture
def tea(db, monkeypatch):
    monkeypatch.setattr(partners, "LATENCY", 0)
    return Product.objects.create(name="Sencha", cents=950, grams=100)


def order(client, product, card="valid"):
    form = {"product": product.pk, "email": "ann@example.com", "card": card}
    assert b"is placed" in client.post("/orders/", form, follow=True).content


def status_and_stock():
    return Order.objects.values_list("status", "product__stock").get()


def test_an_order_is_paid_shipped_and_announced(client, tea, mailoutbox):
    order(client, tea)
    drain()
    assert status_and_stock() == ("shipped", 99)
    assert [mail.subject for mail in mailoutbox] == ["Order shipped"]


def test_a_declined_card_cancels_the_order_and_returns_the_stock(client, tea, mailoutbox):
    order(client, tea, card="declined")
    drain()
    assert (status_and_stock(), mailoutbox) == (("cancelled", 100), [])


def test_retrying_a_dead_shipment_resumes_the_workflow(client, tea, mailoutbox):
    Product.objects.update(grams=None)
    order(client, tea)
    for seconds in 0, 2:
        later = timezone.now() + timedelta(seconds=seconds)
        with freeze_time(later, tick=True), pytest.raises(ValueError, match="no weight"):
            drain()
    Product.objects.update(grams=900)
    assert Job.objects.filter(worker__endswith=".ship").retry() == 1
    drain()
    assert (status_and_stock(), len(mailoutbox)) == (("shipped", 99), 1)


def test_only_a_valid_address_gets_a_welcome_mail(client, tea, mailoutbox):
    assert b"valid email" in client.post("/subscribe/", {"address": "ann"}).content
    client.post("/subscribe/", {"address": "ann@example.com"})
    drain()
    assert [mail.to for mail in mailoutbox] == [["ann@example.com"]]


def test_prices_are_refreshed_by_an_async_job(tea):
    job = refresh_prices.enqueue()
    drain()
    assert job.get_result() == 1
