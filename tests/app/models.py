from django.db import models


class Counter(models.Model):
    name = models.CharField(max_length=50, primary_key=True)
    value = models.IntegerField(default=0)
