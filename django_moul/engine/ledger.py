"""How far each of a node's jobs has got, in memory that its supervisor can read after a crash.

The database knows only that a job was claimed. Without the ledger, a crash would cost an attempt
to every job that was still waiting for a slot, or had completed a moment before.

Each claimed job has a cell, which the dispatcher hands out and only the job's slot writes to. A
cell is never cleared. It names its job and claim, so a stale one matches no claim that is held.
"""

import mmap
import struct
from enum import IntEnum
from typing import NamedTuple

from django_moul.store.outcomes import Claim, Ending, Outcome

CELLS = 2**14  # Enough for the greatest concurrency, with all that may be claimed ahead of it.
CELL_BYTES = 256
# In place of an id. The jobs of a batch share one cell, and a token that no other job has.
WHOLE_BATCH = ""

# The stage, whether the job is repeatable, the claim's token, the job's id, the result's length.
_HEAD = struct.Struct("<B?q64sB")
_RESULT_LENGTH_OFFSET = _HEAD.size - 1
_MAX_RESULT_BYTES = CELL_BYTES - _HEAD.size


class Stage(IntEnum):
    RUNNING = 1
    COMPLETED = 2
    ENDED = 3  # With an outcome that does not fit in a cell.


# Every job writes two of these, and a plain number is far quicker than a member of an enum.
_RUNNING, _COMPLETED, _ENDED = map(int, Stage)


class Entry(NamedTuple):
    stage: Stage
    result: str | None


def is_repeatable(claim: Claim) -> bool:
    """False if interrupting this job, or batch, would discard a job."""
    if claim.batched_with and not all(map(is_repeatable, claim.batched_with)):
        return False
    return claim.max_attempts > 1


class Ledger:
    BYTES = CELLS * CELL_BYTES

    def __init__(self, memory: mmap.mmap, offset: int) -> None:
        self._memory = memory
        self.cells = range(offset, offset + self.BYTES, CELL_BYTES)

    def note_start(self, cell: int, claim: Claim) -> None:
        job_id = claim.id if claim.batched_with is None else WHOLE_BATCH
        _HEAD.pack_into(
            self._memory, cell, _RUNNING, is_repeatable(claim), claim.token, job_id.encode(), 0
        )

    def note_end(self, cell: int, outcome: Outcome) -> None:
        """The stage is written last, so that a crash halfway leaves the job as running."""
        is_completed = outcome.ending is Ending.COMPLETED and not (outcome.failure or outcome.parts)
        if is_completed and outcome.result:
            is_completed = self._write_result(cell, outcome.result.encode())
        self._memory[cell] = _COMPLETED if is_completed else _ENDED

    def _write_result(self, cell: int, result: bytes) -> bool:
        if len(result) > _MAX_RESULT_BYTES:
            return False
        start = cell + _HEAD.size
        self._memory[start : start + len(result)] = result
        self._memory[cell + _RESULT_LENGTH_OFFSET] = len(result)
        return True

    def has_unrepeatable_job(self) -> bool:
        """Whether such a job is running now."""
        start, stop = self.cells.start, self.cells.stop
        stages = self._memory[start:stop:CELL_BYTES]
        repeatable = self._memory[start + 1 : stop : CELL_BYTES]
        return (_RUNNING, False) in zip(stages, repeatable, strict=True)

    def read(self) -> dict[tuple[str, int], Entry]:
        """The jobs that have started, by id and token."""
        entries = {}
        for cell in self.cells:
            stage, _, token, job_id, length = _HEAD.unpack_from(self._memory, cell)
            if stage:
                start = cell + _HEAD.size
                result = self._memory[start : start + length].decode(errors="replace")
                key = (job_id.rstrip(b"\0").decode(errors="replace"), token)
                entries[key] = Entry(Stage(stage), result or None)
        return entries
