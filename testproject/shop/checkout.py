from django.db import transaction

from testproject.shop.models import Order
from testproject.shop.workers import cancel_order, reserve_stock, send_email, ship, take_payment


@transaction.atomic
def place(order: Order) -> None:
    """Save the order together with its workflow: either both are committed, or neither."""
    order.save()
    reserved = reserve_stock.enqueue(order.pk)
    paid = take_payment.using(after=[reserved]).enqueue(order.pk)
    shipped = ship.using(after=[paid]).enqueue(order.pk)
    send_email.using(after=[shipped]).enqueue(order.email, "order_shipped")
    cancel_order.using(after=[paid], when="discarded").enqueue(order.pk)
