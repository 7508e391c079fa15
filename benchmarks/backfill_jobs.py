"""The worker that `backfill.py` times, in a module that its nodes can import."""

from django.db import connection

from django_moul import current_job, worker
from testproject.shop.models import Product

# Both functions write the stock too, so without a lock they would undo a write of the site's.


def raise_price(product: Product) -> None:
    product.cents += 1
    product.save()


def raise_price_in_sql(product: Product) -> None:
    sql = "UPDATE shop_product SET cents = %s, stock = %s WHERE id = %s"
    with connection.cursor() as cursor:
        cursor.execute(sql, [product.cents + 1, product.stock, product.pk])


@worker(backoff=lambda attempt: 0)
def backfill(in_sql: bool) -> int:
    function = raise_price_in_sql if in_sql else raise_price
    return current_job().each("products", Product.objects.all(), function)
