from functools import wraps

import sentry_sdk
from django.core.cache import cache
from django.urls import reverse
from django.utils.translation import gettext

from django_moul import current_job, worker
from tests.demanding.notes.models import Note


def with_note(function):
    """Turns the first positional argument, an id, into its note."""

    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(Note.objects.get(pk=args[0]), *args[1:], **kwargs)

    return wrapper


def as_editor(function):
    """It lacks `wraps`, so a worker under it has to be given its name."""

    async def wrapper():
        return await function("the editor")

    return wrapper


@worker(atomic=True, backoff=lambda attempt: 0)
@with_note
def publish(note: Note):
    note.link += reverse("notes")
    note.save()
    if current_job().attempt == 1:
        sentry_sdk.set_user({"id": f"the author of {note.text}"})
        raise ConnectionError("The press is down.")
    cache.set(note.text, gettext("July"))


@worker
def announce(note: Note):
    """Each customer's note has the same key, so only its own schema gives the right text."""
    return [note.text, note.link, cache.get(note.text)]


@worker(name="notes.review", backoff=lambda attempt: 0)
@as_editor
async def review(editor):
    if current_job().attempt == 1:
        raise LookupError("The reviewer is out.")
    texts = []
    await current_job().aeach("notes", Note.objects.all(), lambda note: texts.append(note.text))
    return [editor, *texts]
