"""Celery's broker, "moul://": a transport for kombu that stores each task's message as a job."""

from queue import Empty
from typing import Any, Self

from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, DatabaseError, connections
from kombu import Message
from kombu.serialization import dumps
from kombu.transport import virtual

from django_moul import compat
from django_moul.celery import app, control, workers
from django_moul.celery.messages import Raw
from django_moul.celery.store import from_any_thread
from django_moul.db import schema
from django_moul.models import JobQuerySet, alias

# Celery reads the replies to a command on another connection than the one that sent it.
_replies: dict[str, list[Raw]] = {}


class Channel(virtual.Channel):
    @from_any_thread
    def basic_publish(self, message: Raw, exchange: str, routing_key: str, **kwargs: Any) -> None:
        conf = app.get().conf
        if exchange == conf.event_exchange:
            return  # Nothing can listen for events, as `moul_worker` says when it starts.
        if exchange == f"{conf.control_exchange}.pidbox":
            self._answer(message)
        elif "task" in message["headers"]:
            message["properties"]["delivery_info"] |= {
                "exchange": exchange,
                "routing_key": routing_key,
            }
            workers.send(message, _queue_for(exchange, routing_key))
            _note_sent()
        else:
            raise ImproperlyConfigured("moul:// carries only Celery's tasks, in task_protocol 2.")

    def _answer(self, message: Raw) -> None:
        kind = message["content-type"]
        command = Message(
            message["body"],
            content_type=kind,
            content_encoding=message["content-encoding"],
            accept={kind},
        ).decode()
        replies = control.obey(command)
        if to := command.get("reply_to"):
            _replies[f"{to['routing_key']}.{to['exchange']}"] = [
                self._reply(reply, command["ticket"]) for reply in replies
            ]

    def _reply(self, reply: object, ticket: str) -> Raw:
        kind, encoding, body = dumps(reply, app.get().conf.task_serializer)
        properties = {"delivery_tag": ticket}
        return dict(self.prepare_message(body, 0, kind, encoding, {"ticket": ticket}, properties))

    def basic_consume(self, queue: str, *args: Any, **kwargs: Any) -> Any:
        if not queue.endswith(f".reply.{app.get().conf.control_exchange}.pidbox"):
            raise ImproperlyConfigured(
                f"Nothing can consume {queue!r} from moul://. In place of `celery worker`, run "
                "manage.py moul_worker, and in place of a monitor such as Flower, use the admin."
            )
        return super().basic_consume(queue, *args, **kwargs)

    def _get(self, queue: str, timeout: float | None = None) -> Raw:
        if not _replies.get(queue):
            raise Empty
        return _replies[queue].pop(0)

    def after_reply_message_received(self, queue: str) -> None:
        _replies.pop(queue, None)

    @from_any_thread
    def _size(self, queue: str) -> int:
        try:
            return _waiting(queue).count()
        except DatabaseError as error:
            if schema.is_out_of_date(error):  # An app's system check may ask during `migrate`.
                return 0
            raise

    @from_any_thread
    def _purge(self, queue: str) -> int:
        return _waiting(queue).delete()[0]

    # Apps that were written for Redis measure a queue with `channel.client.llen(queue)`.

    @property
    def client(self) -> Self:
        return self

    llen = _size


class Transport(virtual.Transport):
    Channel = Channel
    driver_type = driver_name = "moul"
    default_connection_params: dict[str, Any] = {}  # Or kombu warns that the URL has no host.

    def drain_events(self, connection: Any, timeout: float | None = None) -> None:
        """Every reply is there as soon as its command has been sent."""
        super().drain_events(connection, timeout=0)


def _waiting(queue: str) -> JobQuerySet:
    return workers.jobs().filter(queue=queue, state="available")


def _queue_for(exchange: str, routing_key: str) -> str:
    if not exchange:
        return routing_key
    bound = [
        queue.name
        for queue in app.get().amqp.queues.values()
        if queue.exchange is not None
        and (queue.exchange.name, queue.exchange.type) == (exchange, "direct")
        and queue.routing_key == routing_key
    ]
    if len(bound) != 1:
        raise ImproperlyConfigured(
            f"moul:// sends a task to one queue, by its name or through a direct exchange. It "
            f"cannot broadcast, or route {routing_key!r} through the exchange {exchange!r}."
        )
    return str(bound[0])


# Tasks that wait for the caller's commit


def _open_transactions() -> list[Any]:
    used = [connections[name] for name in {DEFAULT_DB_ALIAS, alias()}]
    return [connection for connection in used if connection.in_atomic_block]


def _sent() -> None:
    """As a commit hook, this marks a transaction that has sent a task. A rollback removes it."""


def _note_sent() -> None:
    for connection in _open_transactions():
        if _sent not in compat.commit_hooks(connection):
            connection.on_commit(_sent)


def is_holding_up_tasks() -> bool:
    """On SQLite any transaction does, since it has the lock that a worker needs."""
    return any(
        _sent in compat.commit_hooks(connection)
        or (connection.vendor == "sqlite" and connection.alias == alias())
        for connection in _open_transactions()
    )
