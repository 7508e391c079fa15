"""The subcommands that change things: retry, cancel, pause and resume."""

from argparse import Namespace
from collections.abc import Callable

from django.core.management.base import BaseCommand, CommandError

from django_moul import validation
from django_moul.core.transitions import FINISHED
from django_moul.db import chunks
from django_moul.jobs import registry
from django_moul.management import flows
from django_moul.management.terminal import counted, progress
from django_moul.models import Job, JobQuerySet, Pause
from django_moul.operate.actions import apply_where, is_backing_off
from django_moul.rules import pauses


def selected(given: Namespace) -> JobQuerySet:
    jobs: JobQuerySet = Job.objects.all()
    if given.queue:
        jobs = jobs.filter(queue=given.queue)
    if given.worker:
        _check_worker(given.worker, jobs)
        jobs = jobs.filter(worker=given.worker)
    return jobs.failed_with(given.error) if given.error else jobs


def retry(command: BaseCommand, given: Namespace) -> None:
    _check_queue(given)
    if given.from_step:
        named = _named(given, "rerun", lambda job: job.state != "executing")
        flows.rerun(command, named if given.ids else flows.stuck(selected(given), given), given)
        return
    if given.ids:
        named = _named(given, "retried", _can_retry)
        count = len(named) if given.dry_run else sum(job.retry() for job in named)
        left_out = 0
    else:
        # These come first, or a discarded job that failed again at once would be retried twice.
        hurried = _hurry(given) if given.include_retryable else 0
        count, left_out = _retry_discarded(given)
        count += hurried
    _report(command, "Would retry" if given.dry_run else "Retried", count, given.queue)
    if left_out:
        jobs = counted(left_out, "job")
        command.stdout.write(f"Left out {jobs} that someone cancelled; see --include-cancelled.")
    if not (given.ids or given.include_retryable):
        note_retrying(command, _backing_off(given), see="--include-retryable")
    for held in Pause.objects.filter(queue=given.queue):
        if not (held.worker and given.worker) or held.worker == given.worker:
            command.stdout.write(f"Still paused: {_subject(held.queue, held.worker)}.")


def _can_retry(job: Job) -> bool:
    is_waiting_flow = job.state == "waiting" and job.waits_for is not None
    return is_waiting_flow or job.state in ("discarded", "retryable", "scheduled")


def _retry_discarded(given: Namespace) -> tuple[int, int]:
    """How many jobs were retried, and how many were left out because someone cancelled them."""
    dead = selected(given).filter(state="discarded")
    wanted = dead if given.include_cancelled else dead.filter(cancelled_at=None)
    if given.dry_run:
        count = wanted.count()
        return count, dead.count() - count
    with progress(wanted) as bar:
        retried = dead.retry(include_cancelled=bool(given.include_cancelled), progress=bar)
    return retried, retried.cancelled


def _backing_off(given: Namespace) -> JobQuerySet:
    return selected(given).filter(state__in=("retryable", "scheduled"), cause__isnull=False)


def _hurry(given: Namespace) -> int:
    ids = list(_backing_off(given).values_list("id", flat=True))
    if given.dry_run:
        return len(ids)
    return sum(len(apply_where("retry", chunk, is_backing_off)) for chunk in chunks(ids))


def note_retrying(command: BaseCommand, jobs: JobQuerySet, see: str) -> None:
    count = jobs.count()
    if count:
        command.stdout.write(f"Not counted: {counted(count, 'job')} still retrying; see {see}.")


def cancel(command: BaseCommand, given: Namespace) -> None:
    _check_queue(given)
    if not (given.ids or given.worker or given.error):
        raise CommandError("Say which jobs to cancel: give their ids, --worker or --error.")
    if given.ids:
        named = _named(given, "cancelled", lambda job: job.state not in FINISHED)
        count = len(named) if given.dry_run else sum(job.cancel() for job in named)
    else:
        jobs = selected(given).exclude(state__in=FINISHED)
        if given.dry_run:
            count = jobs.count()
        else:
            with progress(jobs) as bar:
                count = jobs.cancel(progress=bar)
    _report(command, "Would cancel" if given.dry_run else "Cancelled", count, given.queue)


def pause(command: BaseCommand, given: Namespace) -> None:
    if given.worker:
        _check_worker(given.worker, Job.objects.filter(queue=given.queue))
    what = _subject(given.queue, given.worker)
    if pauses.pause(given.queue, given.worker):
        command.stdout.write(f"Paused {what}. Jobs that are running will finish.")
    else:
        command.stdout.write(f"Already paused: {what}.")
    _warn_if_empty(command, given.queue)


def resume(command: BaseCommand, given: Namespace) -> None:
    what = _subject(given.queue, given.worker)
    resumed = pauses.resume(given.queue, given.worker)
    command.stdout.write(f"Resumed {what}." if resumed else f"There was no pause on {what}.")
    for other in Pause.objects.order_by("queue", "worker"):
        command.stdout.write(f"Still paused: {_subject(other.queue, other.worker)}.")


def _named(given: Namespace, done: str, is_allowed: Callable[[Job], bool]) -> list[Job]:
    """The jobs with these ids. One that is out of place stops the command before it acts."""
    found = Job.objects.only("queue", "state", "waits_for").in_bulk(given.ids)
    matching = selected(given).only("id").in_bulk(given.ids)
    for job_id in given.ids:
        job = found.get(job_id)
        if not job:
            raise CommandError(f"No job has the id {job_id}.")
        if job.queue != given.queue:
            raise CommandError(f"{job_id} is in the queue {job.queue}, not {given.queue}.")
        if job_id in matching and not is_allowed(job):
            raise CommandError(f"{job_id} is {job.state}, so it cannot be {done}.")
    return list(matching.values())


def _check_queue(given: Namespace) -> None:
    """Refuse a job's id in the place of the queue, which would seem to succeed and do nothing."""
    queue = Job.objects.filter(pk=given.queue).values_list("queue", flat=True).first()
    is_like_an_id = queue or given.queue.startswith("job_")
    if is_like_an_id and not Job.objects.filter(queue=given.queue).exists():
        line = " ".join([given.subcommand, queue or "QUEUE", given.queue, *given.ids])
        raise CommandError(
            f"No job is in a queue named {given.queue}. The queue comes first: {line}"
        )


def _check_worker(name: str, jobs: JobQuerySet) -> None:
    if name not in registry.workers and not jobs.filter(worker=name).exists():
        short = {known.rpartition(".")[2]: known for known in registry.workers}
        nearest = validation.hint(short.get(name, name), registry.workers)
        raise CommandError(f"No worker is named {name!r}, and no job here names it.{nearest}")


def _report(command: BaseCommand, done: str, count: int, queue: str) -> None:
    command.stdout.write(f"{done} {counted(count, 'job')} in {queue}.")
    if not count:
        _warn_if_empty(command, queue)


def _warn_if_empty(command: BaseCommand, queue: str) -> None:
    if not Job.objects.filter(queue=queue).exists():
        nearest = validation.hint(queue, Job.objects.values_list("queue", flat=True).distinct())
        command.stdout.write(f"The queue {queue} holds no jobs at all.{nearest}")


def _subject(queue: str, worker: str | None) -> str:
    return f"{worker} in the queue {queue}" if worker else f"the queue {queue}"
