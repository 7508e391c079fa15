"""What the buttons do to jobs. Each says whether it changed anything, and in words what it did."""

from django_moul.exceptions import JobExecuting
from django_moul.models import Job, JobQuerySet

Report = tuple[bool, str]


def retry(jobs: JobQuerySet, include_cancelled: bool = False) -> Report:
    count = jobs.retry(include_cancelled=include_cancelled)
    text = f"Retried {_jobs(count)}."
    if count.cancelled:
        text += f" Left out {_jobs(count.cancelled)} that someone cancelled."
    elif not count:
        text += " Only discarded jobs are retried in bulk."
    return bool(count), text


def cancel(jobs: JobQuerySet) -> Report:
    count = jobs.cancel()
    return bool(count), f"Cancelled {_jobs(count)}."


def delete(jobs: JobQuerySet) -> Report:
    count, _ = jobs.delete()
    running = jobs.filter(state="executing").count()
    kept = f" Kept {_jobs(running)} still executing." if running else ""
    return bool(count), f"Deleted {_jobs(count)}.{kept}"


def retry_one(job: Job) -> Report:
    if job.retry():
        return True, "Retried the job."
    return False, f"The job was not retried: it is {job.state}."


def cancel_one(job: Job) -> Report:
    if job.cancel():
        return True, "Cancelled the job."
    return False, f"The job was not cancelled: it is {job.state}."


def delete_one(job: Job) -> Report:
    try:
        job.delete()
    except JobExecuting:
        return False, "The job was not deleted: it is executing. Cancel it first."
    return True, "Deleted the job."


def _jobs(count: int) -> str:
    return f"{count:,} job{'' if count == 1 else 's'}"
