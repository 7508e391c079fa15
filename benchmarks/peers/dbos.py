"""DBOS Transact, tuned: it polls its queue every 10 ms, not every second.

On SQLite it also looks for messages that often, or every millisecond in the resume case, and has
the WAL mode and `synchronous` that our nodes use. A waiting workflow stays in memory on a thread,
and a child is called directly, on its parent's thread. In the resume case the workflow is in the
sender's own process, so it goes on with no claim and no replay.
"""

import threading

import sqlalchemy
from dbos import DBOS, SetWorkflowID

from benchmarks import handlers
from benchmarks.handlers import NAP_SECONDS, ask_for_event, event_name, timed, trial

QUEUE = "benchmark"
POLL_SECONDS = 0.01
WORKS_IN_CALLER = trial.measure == "resume"

nothing = DBOS.step()(handlers.nothing)


@DBOS.workflow()
def double(number: int) -> int:
    return 2 * number


@DBOS.workflow()
def flow(number: int) -> None:
    with timed(number):
        nothing()
        if trial.body == "sleep":
            DBOS.sleep(NAP_SECONDS)
        elif trial.body == "event":
            assert DBOS.recv(ask_for_event(number))
        elif trial.body == "child":
            assert double(number) == 2 * number
        else:
            nothing()
        nothing()


@DBOS.workflow()
def wait_for_event(number: int) -> None:
    with timed(number):
        assert DBOS.recv(ask_for_event(number))


def relax_sqlite(connection, record) -> None:
    connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL")


def launch(queue: str) -> None:
    config = {
        "name": "benchmark",
        "application_version": "1",
        "system_database_url": trial.url.replace("postgres://", "postgresql://"),
        "log_level": "ERROR",
        "enable_otlp": False,
    }
    if trial.on_sqlite:
        sqlalchemy.event.listen(sqlalchemy.Engine, "connect", relax_sqlite)
        config["use_listen_notify"] = False
        seconds = 0.001 if WORKS_IN_CALLER else POLL_SECONDS
        config["notification_listener_polling_interval_sec"] = seconds
    DBOS(config=config)
    DBOS.listen_queues([queue])
    DBOS.launch()


def setup() -> None:
    launch("nothing")  # This process must leave the backlog to the worker.
    DBOS.register_queue(
        QUEUE, worker_concurrency=trial.concurrency, polling_interval_sec=POLL_SECONDS
    )


def enqueue(numbers: range) -> None:
    for number in numbers:
        with SetWorkflowID(f"flow:{number}"):
            if WORKS_IN_CALLER:
                DBOS.start_workflow(wait_for_event, number)
            else:
                DBOS.enqueue_workflow(QUEUE, flow, number)


def wake(number: int, nth: int) -> None:
    DBOS.send(f"flow:{number}", True, event_name(number, nth))


def work() -> None:
    launch(QUEUE)
    threading.Event().wait()
