import csv
import io
import time
from datetime import timedelta
from functools import partial
from uuid import uuid4

from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.core.mail import send_mail
from django.db.models import F

from django_moul import Debounce, Discard, Limit, current_job, periodic, runtime, worker
from testproject.shop import partners
from testproject.shop.models import Order, Product


@worker(queue="orders")
def fulfil(order_id: int) -> None:
    """An order's flow. After each wait it runs again from the top, and skips its finished steps."""
    job = current_job()
    order = Order.objects.get(pk=order_id)
    if order.status in ("cancelled", "refunded"):  # Someone has retried the flow.
        raise Discard("The order was cancelled.")

    job.step("charge", charge, order)
    decisions = [f"approved:{order_id}", f"refused:{order_id}"]
    decision = job.wait_for("review", decisions, timeout=timedelta(days=1))
    if not job.step("approve", settle_review, order, decision and decision.name):
        raise Discard(
            "The order was refused." if decision else "Nobody reviewed the order in time."
        )

    job.run("ship", ship.prepare(order_id))
    job.run("announce", send_email.prepare(order.email, "order_shipped"))
    job.sleep("settle in", timedelta(days=7))
    job.run("survey", send_email.prepare(order.email, "survey"))


def charge(order: Order) -> str:
    """A crash repeats a step, so all of this is safe to do twice."""
    try:
        payment = partners.charge(order.card, order.cents, idempotency_key=order.job_id)
    except partners.CardDeclined as error:
        raise Discard(str(error)) from error
    if not order.move("placed", "paid", to="paid"):
        refund.enqueue(order.pk)
        raise Discard("The order was cancelled while its card was being charged.")
    return payment


def settle_review(order: Order, event: str | None) -> bool:
    """Whether the order is approved. A decision that is on its row already outranks any event."""
    order.move("paid", to="approved" if event == f"approved:{order.pk}" else "refused")
    return Order.objects.filter(pk=order.pk, status="approved").exists()


@worker(queue="orders", limit=Limit(running=2, rate="100/m"), max_attempts=2, backoff=lambda _: 1)
def ship(order_id: int) -> str | None:
    """This is a child and not a step, so that it has a limit and retries of its own."""
    order = Order.objects.get(pk=order_id)
    grams = order.product.grams
    if grams is None:
        raise ValueError(f"{order.product} has no weight. Set one, then retry this job.")
    # The status changes first, so that an order is either shipped or refunded, and never both.
    if not order.move("approved", "shipped", to="shipped"):
        return None
    return partners.book_parcel(grams, idempotency_key=order.job_id)


@worker(queue="orders", atomic=True)
def cancel_order(order_id: int) -> None:
    """Undo an order whose flow was discarded, unless it has been shipped."""
    order = Order.objects.get(pk=order_id)
    charged = ("paid", "approved", "refused")
    if order.move("placed", to="cancelled") or order.move(*charged, to="refunded"):
        Product.objects.filter(pk=order.product_id).update(stock=F("stock") + 1)
        reindex.enqueue(order.product_id)
        refund.enqueue(order_id)  # Even if it is not marked as paid: the bank's reply may be lost.


@worker(queue="orders")
def refund(order_id: int) -> None:
    partners.refund(idempotency_key=Order.objects.get(pk=order_id).job_id)


@worker(name="SendEmailNotification", queue="mail", max_attempts=10, timeout=30)
def send_email(to: str, template: str = "welcome", userId: str | None = None) -> None:
    subject = template.replace("_", " ").capitalize()
    send_mail(
        subject, f"Hello {userId or to},\n\nThank you for visiting.", "shop@example.com", [to]
    )


@periodic(every=60)
@worker(queue="catalogue", timeout=10)
async def refresh_prices() -> int:
    """Ask the supplier for every price, three at a time. The timeout cancels them all."""
    products = [product async for product in Product.objects.all()]
    quotes = [partial(partners.quote, product.cents) for product in products]
    for product, cents in zip(products, await runtime.all(quotes, max_concurrent=3), strict=True):
        product.cents = cents
    return await Product.objects.abulk_update(products, ["cents"])


@periodic(cron="0 6 * * *", timezone="Europe/Berlin", args={"level": 100})
@worker(queue="catalogue")
def restock(level: int) -> int:
    return Product.objects.filter(stock__lt=level).update(stock=level)


@worker(queue="catalogue", unique=Debounce(5))  # A run of orders becomes one job.
def reindex(product_id: int) -> None:
    product = Product.objects.get(pk=product_id)
    product.keywords = f"{product.name.lower()} {'in stock' if product.stock > 0 else 'sold out'}"
    product.save(update_fields=["keywords"])


@worker
def export_prices() -> str | None:
    """Its user watches it, can cancel it, and then downloads the file."""
    job = current_job()
    text = io.StringIO()
    products = Product.objects.order_by("name")
    for done, product in enumerate(products):
        if job.cancelled:
            return None
        job.progress(done, len(products), f"Exporting {product}")
        time.sleep(partners.LATENCY)  # The shop is small, and there would be nothing to watch.
        csv.writer(text).writerow([product.name, product.price, product.stock])
    file = ContentFile(text.getvalue().encode())
    return default_storage.url(default_storage.save(f"{uuid4()}/prices.csv", file))
