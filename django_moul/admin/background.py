"""`background_action`: an action for the project's own admin, which runs a job for each row.

The request only stores the selected keys and enqueues one parent, which makes the jobs.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.utils import model_ngettext, quote
from django.db.models import QuerySet
from django.http import HttpRequest
from django.urls import reverse
from django.utils.html import format_html
from django.utils.text import capfirst

from django_moul.exceptions import Discard, InvalidJob
from django_moul.jobs import model_arguments
from django_moul.jobs.context import current_job
from django_moul.jobs.insert import Prepared
from django_moul.jobs.model_arguments import ModelCodec
from django_moul.jobs.worker import Worker, resolve, worker
from django_moul.models import Job
from django_moul.operate import submissions
from django_moul.schedules import stored

Action = Callable[["admin.ModelAdmin[Any]", HttpRequest, QuerySet[Any]], None]


def background_action(worker: Worker[..., Any], *, description: str | None = None) -> Action:
    """An admin action that enqueues a job of this worker for each selected row."""
    codec = _codec_of_row(worker)
    options = stored.options_for_many(worker, "An admin action")

    def action(page: "admin.ModelAdmin[Any]", request: HttpRequest, rows: QuerySet[Any]) -> None:
        try:
            keys = _keys_of(rows, worker, codec)
        except InvalidJob as error:
            page.message_user(request, str(error), messages.ERROR)
            return
        token = submissions.save_selection(keys)
        parent = for_each_row.using(id=token, queue=worker.option("queue"))
        job = parent.enqueue(worker.name, len(keys), options)
        page.message_user(request, _report(page, request, job, len(keys)), messages.SUCCESS)

    # The admin tells actions apart by name, and two workers may have one function name.
    action.__name__ = worker.name
    label = capfirst(worker.name.rpartition(".")[2].replace("_", " ")).replace("%", "%%")
    return admin.action(action, permissions=["change"], description=description or label)


def _codec_of_row(worker: Worker[..., Any]) -> ModelCodec:
    if not isinstance(worker, Worker):
        raise InvalidJob(f"background_action takes a @worker, not {worker!r:.100}.")
    arguments = worker.arguments
    first = next(iter(arguments.positional), "")
    codec = arguments.models.get(first)
    if not codec or codec.is_list or arguments.required - {first}:
        raise InvalidJob(
            f"background_action calls {worker.name} with one row, so its first parameter must be "
            "annotated with a model, and any others must have defaults."
        )
    return codec


def _keys_of(rows: QuerySet[Any], worker: Worker[..., Any], codec: ModelCodec) -> list[Any]:
    if sample := rows.first():
        worker.prepare(sample)  # This refuses rows of another model, or of another database.
    # A filter across a relation can list a row twice.
    keys = dict.fromkeys(rows.values_list(codec.model._meta.pk.attname, flat=True))
    return [model_arguments.key_as_json(codec.model, key) for key in keys]


def _report(page: "admin.ModelAdmin[Any]", request: HttpRequest, job: Job, count: int) -> str:
    started = f"Working on {count:,} {model_ngettext(page.opts, count)} in the background."
    site = page.admin_site
    if not (site.is_registered(Job) and site.get_model_admin(Job).has_view_permission(request)):
        return started
    url = reverse("admin:django_moul_job_change", args=[quote(job.id)], current_app=site.name)
    return format_html('{} <a href="{}">Follow the progress</a>.', started, url)


@worker
def for_each_row(worker: str, rows: int, options: dict[str, Any]) -> dict[str, int]:
    """The parent of an action's jobs. Its id is the token of the selection that it works on."""
    job = current_job()
    child = resolve(worker).using(**options)
    codec = _codec_of_row(child)

    def jobs() -> Iterator[Prepared]:
        keys = submissions.selection(job.id)
        if len(keys) != rows:
            raise Discard("The selected rows are no longer known. Run the action again.")
        yield from (child.prepare(codec.reference(key)) for key in keys)

    return dict(Counter(each.state for each in job.run_many("rows", jobs(), when="finished")))
