from django.db import models


class Product(models.Model):
    name = models.CharField(max_length=100, unique=True)
    cents = models.PositiveIntegerField()
    stock = models.IntegerField(default=100)
    grams = models.PositiveIntegerField(null=True, blank=True, help_text="Needed for shipping.")
    keywords = models.TextField(editable=False)

    def __str__(self) -> str:
        return self.name

    @property
    def price(self) -> str:
        return f"${self.cents / 100:.2f}"


class Order(models.Model):
    class Card(models.TextChoices):
        valid = "valid"
        declined = "declined"

    class Status(models.TextChoices):
        placed = "placed"
        paid = "paid", "Paid, awaiting approval"
        approved = "approved"
        refused = "refused"
        shipped = "shipped"
        cancelled = "cancelled"
        refunded = "refunded"

    # The order form carries this, so that sending the form twice makes one order.
    token = models.UUIDField(unique=True, null=True)
    product = models.ForeignKey(Product, models.PROTECT)
    cents = models.PositiveIntegerField(default=0, help_text="The price when it was ordered.")
    email = models.EmailField()
    card = models.CharField("test card", max_length=10, choices=Card, default=Card.valid)
    status = models.CharField(max_length=10, choices=Status, default=Status.placed)

    def __str__(self) -> str:
        return f"Order {self.pk}"

    @property
    def job_id(self) -> str:
        return f"order-{self.pk}"

    def move(self, *sources: str, to: str) -> bool:
        """Change the status if it is one of `sources`. Of two jobs that race, only one succeeds."""
        return bool(Order.objects.filter(pk=self.pk, status__in=sources).update(status=to))


class Subscriber(models.Model):
    address = models.EmailField(unique=True)

    def __str__(self) -> str:
        return self.address
