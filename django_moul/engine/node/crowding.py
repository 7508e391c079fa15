"""How many of its slots a node uses, while quick jobs keep Python busy.

A thread gives up the GIL for each query, and on SQLite for each row. When many threads want it,
passing it around can cost as much as the jobs do, so ten slots run fewer jobs than two. A node
therefore rests slots while its jobs use about one core, for as long as that costs no speed.
"""

import math
import statistics
import time

REVIEW_SECONDS = 0.1  # Outcomes come in bunches, which would make a shorter spell look uneven.
FEWEST_JOBS = 10  # With fewer between two reviews, the figures mean little.
FEWEST_SLOTS = 2  # One job can then run while another waits, and a second core can show.
STEP = 0.5  # The part of the busy slots that one review may rest or wake.

# The cores that the jobs used since the last review. The dispatcher needs the GIL as well.
WAITING_CORES = 0.5  # Below this the jobs mostly wait, so every slot opens.
SPARE_CORES = 0.75  # Below this, some slots wake.
CROWDED_CORES = 0.8  # Above this, some slots rest.
PARALLEL_CORES = 1.25  # Above this the jobs work without the GIL, so every slot opens.

LEAST_RATE = 0.8  # As a part of the rate with every slot open. Below it, resting has done harm.
PAUSE_SECONDS = 3  # After that, no slot rests for this long.


class Crowding:
    def __init__(self, slots: int) -> None:
        self.resting = 0  # Slots that are to stay free, even though jobs are waiting.
        self._slots = slots
        self._jobs: list[float] = []
        self._cpu_seconds = 0.0
        self._reviewed_at = time.monotonic()
        self._full_rate = 0.0
        self._paused_until = 0.0

    @property
    def open_slots(self) -> int:
        return self._slots - self.resting

    def review(self, finished: list[float]) -> None:
        """The dispatcher's thread calls this, with the seconds that each new outcome's job ran."""
        self._jobs += finished
        now = time.monotonic()
        elapsed = now - self._reviewed_at
        if elapsed < REVIEW_SECONDS:
            return
        self._reviewed_at = now
        jobs = self._jobs
        self._jobs = []
        cpu_seconds = time.process_time() - time.thread_time()  # Of every thread but ours.
        cores = (cpu_seconds - self._cpu_seconds) / elapsed
        self._cpu_seconds = cpu_seconds
        rate = len(jobs) / elapsed
        if not self.resting:
            self._full_rate = rate
        if len(jobs) < FEWEST_JOBS or not WAITING_CORES < cores < PARALLEL_CORES:
            self.resting = 0
        elif rate < LEAST_RATE * self._full_rate:
            self.resting = 0
            self._paused_until = now + PAUSE_SECONDS
        elif now >= self._paused_until:
            # The median leaves out the slots that long jobs hold, which are not in the crowd.
            self._step(cores, crowd=rate * statistics.median(jobs))

    def _step(self, cores: float, crowd: float) -> None:
        """`crowd` is how many slots have been going from one quick job to the next."""
        if cores < SPARE_CORES:
            self.resting = max(0, self.resting - math.ceil(crowd * STEP))
        elif cores > CROWDED_CORES:
            surplus = round(min(crowd, self.open_slots)) - FEWEST_SLOTS
            self.resting += math.ceil(max(0, surplus) * STEP)
