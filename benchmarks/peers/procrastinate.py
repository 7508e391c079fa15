"""Procrastinate on psycopg, enqueueing through its sync interface."""

from procrastinate import App, PsycopgConnector

from benchmarks.handlers import handle, trial

app = App(connector=PsycopgConnector(conninfo=trial.url))
job = app.task(name="job")(handle)


def setup() -> None:
    app.open()
    app.schema_manager.apply_schema()


def enqueue(numbers: range) -> None:
    for number in numbers:
        job.defer(number=number)


def bulk(numbers: range) -> None:
    job.batch_defer(*({"number": number} for number in numbers))


def work() -> None:
    app.run_worker(concurrency=8 if trial.tuned else 1)
