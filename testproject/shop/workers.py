from functools import partial

from django.core.mail import send_mail
from django.db.models import F

from django_moul import Discard, Limit, current_job, periodic, runtime, worker
from testproject.shop import partners
from testproject.shop.models import Order, Product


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


@worker(queue="catalogue", unique=True)
def reindex(product_id: int) -> None:
    product = Product.objects.get(pk=product_id)
    product.keywords = f"{product.name.lower()} {'in stock' if product.stock > 0 else 'sold out'}"
    product.save(update_fields=["keywords"])


@worker(queue="orders", atomic=True)
def reserve_stock(order_id: int) -> None:
    adjust_stock(order_id, -1)


@worker(queue="orders", atomic=True)
def cancel_order(order_id: int) -> None:
    adjust_stock(order_id, +1)
    Order.objects.filter(pk=order_id).update(status=Order.Status.cancelled)


def adjust_stock(order_id: int, change: int) -> None:
    product_id = Order.objects.get(pk=order_id).product_id
    Product.objects.filter(pk=product_id).update(stock=F("stock") + change)
    reindex.using(delay=5).enqueue(product_id)  # A run of orders becomes one job.


@worker(queue="orders", limit=Limit(running=2, rate="100/m"))
def take_payment(order_id: int) -> str:
    job, order = current_job(), Order.objects.get(pk=order_id)
    try:
        authorisation = job.step(
            "authorise", partners.authorise, order.card, order.product.cents, idempotency_key=job.id
        )
    except partners.CardDeclined as error:
        raise Discard(str(error)) from error
    job.progress(1, 2, "authorised")
    payment = job.step("capture", partners.capture, authorisation)
    job.progress(2, 2, "captured")
    Order.objects.filter(pk=order_id).update(status=Order.Status.paid)
    return payment


@worker(queue="orders", max_attempts=2, backoff=lambda attempt: 1)
def ship(order_id: int) -> str:
    product = Order.objects.get(pk=order_id).product
    if product.grams is None:
        raise ValueError(f"{product} has no weight. Set one in the admin, then retry this job.")
    parcel = partners.book_parcel(product.grams)
    Order.objects.filter(pk=order_id).update(status=Order.Status.shipped)
    return parcel
