"""Text for a terminal, where whatever a job wrote must stay text."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

from django.core.management.base import BaseCommand
from django.db.models import QuerySet

from django_moul.db import CHUNK, chunks
from django_moul.models import Job, Progress

MAX_CAUSES = 15


def printable(text: str) -> str:
    """One line, with escape codes and other control characters spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def span(seconds: float) -> str:
    for unit, size in ("d", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def iso(moment: datetime) -> str:
    return moment.astimezone().isoformat(timespec="seconds")


def write_json(command: BaseCommand, items: Iterable[object]) -> None:
    """An array, an item to a line, without holding all of it in memory."""
    command.stdout.write("[", ending="")
    for index, item in enumerate(items):
        command.stdout.write(f"{',' if index else ''}\n{json.dumps(item, default=iso)}", ending="")
    command.stdout.write("\n]")


def write_table(
    command: BaseCommand, header: Sequence[str], rows: Iterable[Sequence[object]]
) -> bool:
    """A table, without holding all of it in memory. False if there was no row to write."""
    has_rows = False
    for chunk in chunks(rows):
        text = table(header, chunk)
        command.stdout.write(text.partition("\n")[2] if has_rows else text)
        has_rows = True
    return has_rows


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns, with numbers to the right."""
    cells = [[f"{v:,}" if type(v) is int else printable(str(v)) for v in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    pads = [str.rjust if type(value) is int else str.ljust for value in rows[0]]
    return "\n".join(
        "  ".join(pad(v, w) for pad, v, w in zip(pads, line, widths, strict=True)).rstrip()
        for line in [header, *cells]
    )


def causes_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A table of the first groups of failures, which counts the others."""
    hidden = len(rows) - MAX_CAUSES
    more = f"\n… and {counted(hidden, 'smaller group')}" if hidden > 0 else ""
    return table(header, rows[:MAX_CAUSES]) + more


@contextmanager
def progress(jobs: QuerySet[Job]) -> Iterator[Progress | None]:
    """A bar, if these jobs take more than one chunk and someone is there to watch it."""
    if sys.stderr.isatty() and (total := jobs.count()) > CHUNK:
        from tqdm import tqdm

        with tqdm(total=total, unit=" jobs", leave=False) as bar:
            yield bar.update
    else:
        yield None
