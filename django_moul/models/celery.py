"""What Celery's result backend stores. The table stays empty on a site without Celery."""

from datetime import datetime

from django.db import models

from django_moul.fields import MomentField, NameField, PartialIndex, as_django_time
from django_moul.models.internal import Internal

ROWS_PER_PRUNE = 1000


class CeleryValue(Internal):
    """A task's result, a chord's count or one of its parts, or the note that a task is revoked."""

    id = NameField(primary_key=True, max_length=190)
    data = models.BinaryField()
    chord = NameField(max_length=190, null=True, help_text="The chord that it is a part of.")
    expires_at = MomentField(null=True, db_index=True)

    class Meta(Internal.Meta):
        db_table = "moul_celery_value"
        indexes = [
            PartialIndex(
                name="moul_chord_parts", only=models.Q(chord__isnull=False), fields=["chord"]
            )
        ]

    @classmethod
    def prune(cls, now: datetime) -> int:
        expired = cls.objects.filter(expires_at__lt=as_django_time(now))
        some = list(expired.values_list("id", flat=True)[:ROWS_PER_PRUNE])
        return expired.filter(pk__in=some).delete()[0]
