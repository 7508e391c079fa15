"""What a supervisor tells its nodes when it starts them."""

from collections.abc import Mapping
from dataclasses import dataclass, field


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
