"""Working out stored jobs' keys, without running the project's code while locks are held.

A key is made from decoded arguments, and decoding one of the project's classes runs its
`__post_init__` or validators, which may be slow or use the database. So a claim leaves such a job
in the queue when it first meets it. Its key is worked out once the locks are free, for the next
claim to use. Jobs with only plain arguments have no need of this.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from django_moul import serialization
from django_moul.core.outcomes import Claim
from django_moul.rules.limits import digest

if TYPE_CHECKING:
    from django_moul.jobs.worker import Worker

K = TypeVar("K")


class Keys(Generic[K]):
    def __init__(
        self, key_of: Callable[[Claim], K], runs_project_code: Callable[[str], bool]
    ) -> None:
        """`runs_project_code` says whether `key_of` may do so for a worker, given by name."""
        self._key_of = key_of
        self._runs_project_code = runs_project_code
        self._known: dict[str, K] = {}
        self._in_use: dict[str, K] = {}  # The known ones that have been asked about lately.
        self._wanted: dict[str, Claim] = {}

    def unknown(self, jobs: list[Claim]) -> list[Claim]:
        """The jobs whose keys cannot be read until `work_out` has been called."""
        names = set(filter(self._runs_project_code, {job.worker for job in jobs}))
        unknown = []
        for job in [job for job in jobs if job.worker in names] if names else ():
            inputs = _inputs(job)
            if inputs in self._known:
                self._in_use[inputs] = self._known[inputs]
            else:
                self._wanted[inputs] = job
                unknown.append(job)
        return unknown

    def work_out(self) -> None:
        """Call this with no lock held."""
        if self._wanted:
            new = {inputs: self._key_of(job) for inputs, job in self._wanted.items()}
            self._known = self._in_use | new
            self._in_use = {}
            self._wanted = {}

    def __getitem__(self, job: Claim) -> K:
        if self._runs_project_code(job.worker):
            return self._known[_inputs(job)]
        return self._key_of(job)


@lru_cache(maxsize=1024)
def decodes_own_types(worker: "Worker[..., Any] | None") -> bool:
    """Whether a worker's arguments, or their defaults, may be of the project's own types."""
    if not worker:
        return False
    arguments = worker.arguments
    codecs = [*arguments.codecs.values(), arguments.other or serialization.PLAIN]
    defaults = [serialization.is_standard(type(value)) for value in arguments.defaults.values()]
    return not (all(defaults) and all(codec.is_standard for codec in codecs))


def _inputs(job: Claim) -> str:
    """The id is not enough, since a debounced job's arguments can change."""
    return digest(job.id, job.worker, job.args, job.meta, str(job.timeout))
