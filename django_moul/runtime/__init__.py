"""Structured concurrency on asyncio. Provisional: names and behaviour may still change."""

from sys import platform

from .cancellation import Fn, handle_cancellation, is_being_cancelled
from .clock import (
    ExponentialDelay,
    FixedDelay,
    Immediate,
    RetryMethod,
    Timer,
    now,
    pause,
    retry,
    sleep,
)
from .combinators import all, any, run, set_external_event_loop, with_timeout, with_timeout_opt
from .errors import (
    BreakFromSpawnLoop,
    QueueAlreadyClosed,
    TimerCancelled,
    WaitedTaskAlreadyCancelled,
)
from .group import TaskGroup, with_task_group
from .synchronisation import (
    Blocking,
    Cond,
    DiscardLatest,
    DiscardOldest,
    Mutex,
    Queue,
    QueueKind,
    Semaphore,
    Unbounded,
)
from .task import Lazy, Task, protect_from_cancel
from .waiting import SourceLoc, set_deadlock_handler

__all__ = [
    "Blocking",
    "BreakFromSpawnLoop",
    "Cond",
    "DiscardLatest",
    "DiscardOldest",
    "ExponentialDelay",
    "FixedDelay",
    "Fn",
    "Immediate",
    "Lazy",
    "Mutex",
    "Queue",
    "QueueAlreadyClosed",
    "QueueKind",
    "RetryMethod",
    "Semaphore",
    "SourceLoc",
    "Task",
    "TaskGroup",
    "Timer",
    "TimerCancelled",
    "Unbounded",
    "WaitedTaskAlreadyCancelled",
    "all",
    "any",
    "handle_cancellation",
    "is_being_cancelled",
    "now",
    "pause",
    "platform",
    "protect_from_cancel",
    "retry",
    "run",
    "set_deadlock_handler",
    "set_external_event_loop",
    "sleep",
    "with_task_group",
    "with_timeout",
    "with_timeout_opt",
]
