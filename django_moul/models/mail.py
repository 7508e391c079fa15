"""Mail that waits to be sent. It is kept apart from its job, where no page or API shows it."""

from datetime import datetime, timedelta

from django.db import models

from django_moul.models.internal import Internal
from django_moul.models.job import Job

# For this long after it was discarded, a mail can still be retried.
KEEP_DISCARDED = timedelta(days=7)


class MailPiece(Internal):
    """A slice of one encoded message. A whole one could outgrow a MySQL packet."""

    job = models.ForeignKey(
        Job, models.CASCADE, related_name="+", db_index=False, db_constraint=False
    )
    number = models.IntegerField(help_text="Its place in the message, from 0.")
    data = models.BinaryField()

    class Meta(Internal.Meta):
        db_table = "moul_mail_piece"
        constraints = [
            models.UniqueConstraint(name="moul_mail_piece_once", fields=["job", "number"])
        ]

    @classmethod
    def drop(cls, job_id: str) -> None:
        cls.objects.filter(job_id=job_id).delete()

    @classmethod
    def prune(cls, now: datetime) -> None:
        expired = cls.objects.filter(number=0, job__discarded_at__lt=now - KEEP_DISCARDED)
        for job_id in expired.values_list("job_id", flat=True):
            cls.drop(job_id)
