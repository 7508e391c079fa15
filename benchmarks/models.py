from django.db import models


class Order(models.Model):
    """What the site, and a job that uses the ORM, write."""

    number = models.IntegerField()
