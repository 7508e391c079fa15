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
