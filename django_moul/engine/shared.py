"""The one channel between a node and its supervisor: a file that both map into memory.

It outlasts the node however that ends, and using it needs no system call, no lock and no help
from the other process. It has three parts:

- `SharedState`, a few deadlines and flags.
- The `Ledger`, which says how far each claimed job has got.
- A message. The supervisor puts the node's assignment there, and the node its unrecorded outcomes.
"""

import ctypes
import mmap
import os
import pickle
import tempfile
from typing import IO, Any, Self

from django_moul.engine.ledger import Ledger

# In a node's environment, this holds the file's descriptor or, if it has one, its name.
ENVIRONMENT_KEY = "DJANGO_MOUL_NODE"
MAX_CAPS = 1000  # Queues in `--queues` that may have a cap.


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
