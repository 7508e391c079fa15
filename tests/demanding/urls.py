import sentry_sdk
from anymail.message import AnymailMessage
from django.db import transaction
from django.http import JsonResponse
from django.urls import path
from django.utils import translation

from django_moul import enqueue_many
from tests.demanding.notes.models import Note
from tests.demanding.notes.tasks import publishing, upkeep


def write(request):
    """Read, write and enqueue, all in the request's transaction."""
    sentry_sdk.set_user({"id": "the visitor"})
    note = Note.objects.create(text=f"{request.POST['text']} {Note.objects.count() + 1}")
    with translation.override(request.POST["language"]):
        published = publishing.publish.enqueue(note.pk)
        tell_readers(request, note)
    announced = publishing.announce.using(after=published).enqueue(note)
    if "regret" in request.POST:
        raise ValueError("The view failed after enqueueing.")
    return JsonResponse({"published": published.id, "announced": announced.id})


def tell_readers(request, note):
    readers = {"ann@example.com": {"note": note.text}, "bob@example.com": {"note": note.text}}
    subject = translation.gettext_lazy("July")
    message = AnymailMessage(subject, "%recipient.note%", "notes@example.com", list(readers))
    message.merge_data = readers
    message.request = request  # As a templated message keeps it.
    message.send()


@transaction.non_atomic_requests
async def review(request):
    return JsonResponse({"reviewed": (await publishing.review.aenqueue()).id})


def index(request):
    enqueue_many(upkeep.reindex.prepare() for _ in range(6))
    return JsonResponse({})


def linger(request):
    jobs = {"lingering": upkeep.linger.enqueue(), "alingering": upkeep.alinger.enqueue()}
    return JsonResponse({name: job.id for name, job in jobs.items()})


urlpatterns = [
    path("notes/", write, name="notes"),
    path("review/", review),
    path("index/", index),
    path("linger/", linger),
]
