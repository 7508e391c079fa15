from uuid import uuid4

from django.db import models


class Counter(models.Model):
    name = models.CharField(max_length=50, primary_key=True)
    value = models.IntegerField(default=0)


class Receipt(models.Model):
    job = models.ForeignKey("django_moul.Job", models.PROTECT, db_constraint=False)


class Note(models.Model):
    job = models.ForeignKey("django_moul.Job", models.CASCADE, db_constraint=False)


class Bookmark(models.Model):
    job = models.ForeignKey("django_moul.Job", models.SET_NULL, null=True, db_constraint=False)


class Mention(models.Model):
    job = models.ForeignKey("django_moul.Job", models.DO_NOTHING, db_constraint=False)


class Folder(models.Model):
    jobs = models.ManyToManyField("django_moul.Job", db_constraint=False)


class ListedManager(models.Manager):
    def get_queryset(self):
        return super().get_queryset().filter(is_listed=True)


class Item(models.Model):
    visits = models.IntegerField(default=0)
    is_listed = models.BooleanField(default=True)

    objects = ListedManager()

    class Meta:
        ordering = ["-id"]


class Ticket(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid4)
    visits = models.IntegerField(default=0)


class SeasonTicket(Ticket):
    """Its row is in two tables."""


class Reading(models.Model):
    pk = models.CompositePrimaryKey("day", "meter")
    day = models.DateField()
    meter = models.IntegerField()
    visits = models.IntegerField(default=0)
