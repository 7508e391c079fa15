"""The log lines of one attempt, on their way to the database.

The handler's threads add lines, and the dispatcher's thread stores them, on its own connection.
That is why they show while the job runs, and why the handler's rollback does not take them away.
"""

import logging
import threading
from collections import deque

from django_moul.core.failures import storable, truncate_and_escape
from django_moul.core.logs import MAX_LINES
from django_moul.core.outcomes import Line
from django_moul.masking import Masker

MAX_LINE_CHARACTERS = 4000

_formatter = logging.Formatter()


class LogBuffer:
    def __init__(self) -> None:
        self._lines: deque[Line] = deque(maxlen=MAX_LINES)
        self._count = 0
        self._lock = threading.Lock()

    def add(self, record: logging.LogRecord, masker: Masker) -> None:
        level = truncate_and_escape(record.levelname, 100)[:20]
        logger = truncate_and_escape(record.name, 500)[:190]
        message = storable(_text_of(record), MAX_LINE_CHARACTERS, masker)
        with self._lock:
            self._count += 1
            self._lines.append(Line(self._count, record.created, level, logger, message))

    def unsaved(self) -> list[Line]:
        with self._lock:
            return list(self._lines)

    def take(self) -> list[Line]:
        with self._lock:
            lines = list(self._lines)
            self._lines.clear()
        return lines


def _text_of(record: logging.LogRecord) -> str:
    try:
        text = record.getMessage()
        if record.exc_info:
            text += "\n" + _formatter.formatException(record.exc_info)
    except Exception as error:  # A mistake in a logging call never raises in its caller.
        where = f"{record.filename}:{record.lineno}"
        return f"<the message logged at {where} could not be formatted: {type(error).__name__}>"
    return text
