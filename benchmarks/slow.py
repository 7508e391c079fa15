"""The slow profile: 1 ms more for each fsync, and 0.5 ms more for each round trip to the server."""

import os
import subprocess
from pathlib import Path
from unittest.mock import patch

from tests.servers import Postgres


def build_library(folder: Path) -> str:
    library = str(folder / "slow.so")
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    folder.chmod(0o755)  # The server may run as another user.
    return library


class SlowPostgres(Postgres):
    def __init__(self, library: str) -> None:
        self.library = library

    def command(self) -> list[str]:
        return [*super().command(), "-c", "max_connections=500"]  # For sixteen nodes' slots.

    def start(self) -> None:
        with patch.dict(os.environ, LD_PRELOAD=self.library, SLOW_NETWORK="1"):
            super().start()
