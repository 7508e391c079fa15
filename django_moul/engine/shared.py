"""The one channel between a node and its supervisor: a file that both map into memory.

It outlasts the node however that ends, and using it needs no system call, no lock and no help
from the other process. It has three parts:

- A message. The supervisor puts the node's `Assignment` there, and the node the outcomes that it
  could not record.
- `SharedState`, a few deadlines and flags.
- The `Ledger`, which says how far each claimed job has got.
"""

import ctypes
import mmap
import os
import pickle
import struct
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import IO, Any, NamedTuple, Self

from django_moul.core.outcomes import Claim, Ending, Outcome

# In a node's environment, this holds the file's descriptor or, if it has one, its name.
ENVIRONMENT_KEY = "DJANGO_MOUL_NODE"
MAX_CAPS = 1000  # Queues in `--queues` that may have a cap.

# The ledger has cells for the greatest concurrency, with all that may be claimed ahead of it.
CELLS = 2**14
CELL_BYTES = 256
# In place of an id. The jobs of a batch share one cell, and a token that no other job has.
WHOLE_BATCH = ""

# The stage, whether the job is repeatable, the claim's token, the job's id, the result's length.
_HEAD = struct.Struct("<B?q64sB")
_RESULT_LENGTH_OFFSET = _HEAD.size - 1
_MAX_RESULT_BYTES = CELL_BYTES - _HEAD.size


@dataclass(frozen=True, kw_only=True)
class NodeConfig:
    concurrency: int
    # The queues to serve, each with its cap on slots or None. Empty means every queue.
    queues: Mapping[str, int | None] = field(default_factory=dict)
    burst: bool = False
    max_jobs: int | None = None
    max_memory_mb: int | None = None
    runs_suspects: bool = False  # It runs only the jobs that were running when a node died.

    @property
    def caps(self) -> dict[str, int]:
        return {queue: cap for queue, cap in self.queues.items() if cap}


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How to start a new interpreter that has the project loaded."""

    command: list[str]
    # Pickled settings by name, where the command alone would not give the node the same ones.
    settings: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Assignment:
    name: str
    config: NodeConfig
    launch: Launch


class Loan(ctypes.Structure):
    """Slots of a capped queue that a node leaves to suspects. See `supervisor/caps.py`."""

    slots: int
    free_at: float  # When the node last read `slots`, and found that its own jobs left them free.

    _fields_ = [("slots", ctypes.c_int), ("free_at", ctypes.c_double)]


class SharedState(ctypes.Structure):
    """Times are by `time.monotonic()`, which all the processes on a host agree on."""

    lease_ends: float
    grace_ends: float  # When repeatable jobs will be interrupted. Infinite until a stop begins.
    stop_by: float  # When all will be. Infinite unless a stop cannot wait for them.
    heartbeat_at: float  # When the node's event loop last ran.
    progress_at: float  # When its dispatcher last recorded and claimed all that it could.
    ended_at: float  # When it left its unrecorded outcomes as the message.
    is_leaving: bool  # It claims no more. Either process may set this.
    is_done: bool  # A burst has found nothing more to do.
    is_quiet: bool  # It neither runs a handler nor will start one, so it needs no lease.
    is_hindered: bool  # It claims nothing for now, because its handlers would fail.
    loans: "ctypes.Array[Loan]"  # In the order of `NodeConfig.caps`.

    _fields_ = [
        ("lease_ends", ctypes.c_double),
        ("grace_ends", ctypes.c_double),
        ("stop_by", ctypes.c_double),
        ("heartbeat_at", ctypes.c_double),
        ("progress_at", ctypes.c_double),
        ("ended_at", ctypes.c_double),
        ("is_leaving", ctypes.c_bool),
        ("is_done", ctypes.c_bool),
        ("is_quiet", ctypes.c_bool),
        ("is_hindered", ctypes.c_bool),
        ("loans", Loan * MAX_CAPS),
    ]

    def stop(self, grace_ends: float, *, waits_for_unrepeatable: bool) -> None:
        self.grace_ends = min(self.grace_ends, grace_ends)
        if not waits_for_unrepeatable:
            self.stop_by = min(self.stop_by, grace_ends)
        self.is_leaving = True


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
    """How far each of a node's jobs has got, for its supervisor to read after a crash.

    The database knows only that a job was claimed. Without the ledger, a crash would cost an
    attempt to every job that was still waiting for a slot, or had completed a moment before.

    Each claimed job has a cell, which the dispatcher hands out and only the job's slot writes to. A
    cell is never cleared. It names its job and claim, so a stale one matches no claim that is held.
    """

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


_LEDGER_OFFSET = ctypes.sizeof(SharedState)
_MESSAGE_OFFSET = _LEDGER_OFFSET + Ledger.BYTES


class SharedFile:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        memory = mmap.mmap(file.fileno(), _MESSAGE_OFFSET)
        self.state = SharedState.from_buffer(memory)
        self.ledger = Ledger(memory, _LEDGER_OFFSET)

    @classmethod
    def create(cls) -> Self:
        file: IO[bytes]
        if hasattr(os, "memfd_create"):  # On Linux this needs no writable folder.
            file = open(os.memfd_create("moul"), "r+b")  # noqa: SIM115
        else:
            file = tempfile.NamedTemporaryFile(prefix="moul-")  # noqa: SIM115
        file.truncate(_MESSAGE_OFFSET)
        return cls(file)

    @classmethod
    def inherit(cls) -> Self:
        """In a node, the file that its supervisor has passed on."""
        address = os.environ[ENVIRONMENT_KEY]
        if address.isdigit():
            os.set_inheritable(int(address), False)
            descriptor = os.dup(int(address))
        else:  # Windows lets a temporary file be opened again only with this flag.
            descriptor = os.open(address, os.O_RDWR | getattr(os, "O_TEMPORARY", 0))
        return cls(open(descriptor, "r+b"))

    def write_message(self, message: object) -> None:
        self.file.seek(_MESSAGE_OFFSET)
        self.file.write(pickle.dumps(message))
        self.file.flush()

    def read_message(self) -> Any:
        self.file.seek(_MESSAGE_OFFSET)
        return pickle.loads(self.file.read())
