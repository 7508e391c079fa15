"""Push jobs through several nodes while injecting faults, then audit the handlers' own records.

It starts a throwaway database of its own, so that it can crash it. The seed fixes the load and
the faults, though not the instant at which the operating system lets each one land.
"""

import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import django

from tests.servers import MariaDB, Postgres

SERVERS = {"sqlite": None, "postgres": Postgres, "mariadb": MariaDB}


def main() -> int:
    scheme = urlsplit(os.environ.get("DATABASE_URL", "sqlite:")).scheme
    usual = {"sqlite": "sqlite", "mysql": "mariadb"}.get(scheme, "postgres")
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--database", choices=SERVERS, default=usual)
    options = parser.parse_args()
    if options.jobs < 1000:
        parser.error("--jobs must be at least 1000, or the faults would find nothing running")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="moul-chaos-"))
    (folder / "events").touch()
    with ExitStack() as stack:
        server = (kind := SERVERS[options.database]) and stack.enter_context(kind())
        os.environ.update(
            DATABASE_URL=server.url if server else f"sqlite:///{folder}/db.sqlite3",
            DJANGO_SETTINGS_MODULE="tests.settings",
            TEST_EVENTS=str(folder / "events"),
            TEST_SETTINGS=json.dumps({"DEBUG": False}),
        )
        django.setup()
        from tests.chaos.run import run

        audit = run(options.jobs, options.seed, server, folder)

    print(f"Chaos on {options.database}, seed {options.seed}")
    for name, figure in audit.figures.items():
        print(f"  {name:<44}{figure:>10,}")
    for promise, breaches in audit.breaches.items():
        print(f"{f'FAILED ({len(breaches)})' if breaches else 'ok':<4} {promise}")
        for breach in breaches[:5]:
            print(f"       {breach}")
    if any(audit.breaches.values()):
        print(f"The records and logs are in {folder}.")
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
