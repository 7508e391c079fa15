"""The tables behind sleeps, events and children. Only `store` writes them."""

from django.db import models

from django_moul.fields import JSONTextField, MomentField, NameField
from django_moul.models.internal import Internal
from django_moul.models.job import Job


class Wait(Internal):
    """A sleep, or a wait for an event or for children, that a job has reached.

    It is over once its answer is stored, as the job's `Step` of the same name.
    """

    job = models.ForeignKey(
        Job, models.CASCADE, related_name="waits", db_index=False, db_constraint=False
    )
    name = NameField(max_length=190)
    kind = NameField(max_length=8, help_text="sleep, event or children")
    started_at = MomentField()
    deadline = MomentField(null=True)
    children = models.IntegerField(null=True, help_text="How many it enqueued.")
    event_id = models.BigIntegerField(null=True, help_text="The event that it took.")
    scope = NameField(max_length=190, null=True)
    event_names = JSONTextField(default=list)

    class Meta(Internal.Meta):
        db_table = "moul_wait"
        constraints = [models.UniqueConstraint(name="moul_wait_once", fields=["job", "name"])]
        indexes = [models.Index(name="moul_events_taken", fields=["job", "event_id"])]


class Event(Internal):
    """What `emit` stored. Each job that waits for its name may take it once."""

    topic = NameField(max_length=32, help_text="A digest of its scope and name.")
    scope = NameField(max_length=190)
    name = NameField(max_length=190)
    unique_key = NameField(max_length=32, null=True, help_text="A digest of its scope and id.")
    emitted_at = MomentField()
    value = JSONTextField(null=True)

    class Meta(Internal.Meta):
        db_table = "moul_event"
        constraints = [models.UniqueConstraint(name="moul_event_once", fields=["unique_key"])]
        indexes = [models.Index(name="moul_events_of", fields=["topic", "emitted_at", "id"])]


class Subscription(Internal):
    """A waiting job is to be woken by an event of this topic, or at the deadline."""

    job = models.ForeignKey(
        Job, models.CASCADE, related_name="subscriptions", db_index=False, db_constraint=False
    )
    topic = NameField(max_length=32)
    since = MomentField(help_text="Earlier events were too old when the wait began.")
    deadline = MomentField(null=True)

    class Meta(Internal.Meta):
        db_table = "moul_subscription"
        indexes = [
            models.Index(name="moul_subscriptions_of", fields=["job"]),
            models.Index(name="moul_subscribers_to", fields=["topic"]),
        ]
