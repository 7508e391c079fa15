"""The command line's grammar, and the checks on its values."""

import re
from argparse import SUPPRESS, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Mapping
from typing import Any

from django.core.management.base import CommandError

from django_moul import options, validation
from django_moul.engine.shared import MAX_CAPS
from django_moul.flows import journal

EXAMPLE = "example:\n  manage.py moul_worker {}"

_RUNNING: dict[str, dict[str, Any]] = {
    "--queues": {
        "action": "append",
        "metavar": "NAME[:CAP],…",
        "help": "Serve only these. A cap limits a queue's share of each process's slots.",
    },
    "--concurrency": {"type": int, "metavar": "N", "help": "Slots in each process (default 10)."},
    "--processes": {
        "metavar": "N|auto",
        "help": "Processes that run jobs (default 1). With auto, one for each core.",
    },
    "--burst": {"action": "store_true", "help": "Exit when nothing is due."},
    "--reload": {"action": "store_true", "help": "Restart when code changes; for development."},
    "--max-jobs": {"type": int, "metavar": "N", "help": "Replace a process after this many jobs."},
    "--max-memory": {"type": int, "metavar": "MB", "help": "Replace a process that outgrows this."},
}
_OTHERS: dict[str, dict[str, Any]] = {
    "[queue]": {"nargs": "?", "metavar": "QUEUE", "help": "Left out, every queue."},
    "queue": {"metavar": "QUEUE"},
    "ids": {"nargs": "*", "default": [], "metavar": "JOB_ID"},
    "id": {"metavar": "JOB_ID"},
    "terms": {
        "nargs": "*",
        "default": [],
        "metavar": "TERM",
        "help": "An id, a word in the arguments or the error, order=17 or tag:import.",
    },
    "--state": {"help": "Only jobs in this state, or failed or retrying ones."},
    "--queue": {"help": "Only this queue's jobs."},
    "--tag": {"help": "Only jobs with this tag."},
    "--since": {"metavar": "WHEN", "help": "Only those enqueued since 2030-01-31, or 2h ago."},
    "--until": {"metavar": "WHEN", "help": "Only those enqueued until then."},
    "--limit": {"type": int, "metavar": "N", "help": "List at most this many (default 50)."},
    "--before": {"metavar": "PLACE", "help": "Go on from where an earlier list stopped."},
    "--worker": {"help": "Only this worker's jobs."},
    "--error": {"metavar": "TEXT", "help": "Only jobs whose last error has this text or cause."},
    "--include-cancelled": {"action": "store_true", "help": "Also those that someone cancelled."},
    "--include-retryable": {"action": "store_true", "help": "Also hurry those awaiting a retry."},
    "--from-step": {"metavar": "NAME", "help": "Rerun flows from this step. It asks first."},
    "--noinput": {"action": "store_true", "help": "Do not ask before rerunning."},
    "--dry-run": {"action": "store_true", "help": "Count the jobs, and change nothing."},
    "--search": {"metavar": "TEXT", "help": "Only those with this in the name, worker or scope."},
    "--json": {"action": "store_true", "help": "Print JSON."},
    "--unmasked": {"action": "store_true", "help": "Leave secrets in the JSON."},
    "--any-host": {"action": "store_true", "help": "Accept a node on any host."},
}
# Each one's purpose, arguments and example.
_SUBCOMMANDS = {
    "list": (
        "Search for jobs, and list them newest first with their arguments.",
        "terms --state --queue --worker --tag --since --until --limit --before --json",
        "ann@example.com --state discarded --since 7d",
    ),
    "list-failed": (
        "List discarded jobs, oldest first, and sum them up by cause.",
        "[queue] --worker --error --json --unmasked",
        "mail --error timeout",
    ),
    "steps": (
        "List a flow's steps, waits, stored failures and undos, oldest first.",
        "id --limit --json",
        "fulfil:17",
    ),
    "retry": (
        "Run a queue's discarded jobs again, or the jobs named.",
        "queue ids --worker --error --include-cancelled --include-retryable --from-step --noinput "
        "--dry-run",
        "mail --worker SendEmailNotification --dry-run",
    ),
    "cancel": (
        "Discard unfinished jobs, chosen by id or by a filter.",
        "queue ids --worker --error --dry-run",
        "mail --worker SendEmailNotification",
    ),
    "pause": (
        "Start no more jobs of a queue, or of one worker in it.",
        "queue --worker",
        "mail --worker SendEmailNotification",
    ),
    "resume": ("Undo a pause.", "queue --worker", "mail --worker SendEmailNotification"),
    "schedules": (
        "List declared and stored schedules, with their next and last runs.",
        "--search --json",
        "--search report",
    ),
    "status": ("Show queues, nodes, and what is failing and why.", "--json", "--json"),
    "health": (
        "Exit with 0 if the database answers and this host has a working node, else with 1.",
        "--any-host",
        "--any-host",
    ),
}


def declare(parser: ArgumentParser) -> None:
    for name, spec in _RUNNING.items():
        parser.add_argument(name, **spec)
    subparsers = parser.add_subparsers(
        dest="subcommand", title="subcommands", metavar="[SUBCOMMAND]"
    )
    for name, (purpose, arguments, example) in _SUBCOMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=purpose,
            description=purpose,
            epilog=EXAMPLE.format(f"{name} {example}"),
            formatter_class=RawDescriptionHelpFormatter,
        )
        for argument in arguments.split():
            subparser.add_argument(argument.strip("[]"), **_OTHERS[argument])
        # Django's own options, so that they may follow the subcommand too.
        hidden: dict[str, Any] = {"default": SUPPRESS, "help": SUPPRESS}
        subparser.add_argument("-v", "--verbosity", type=int, choices=range(4), **hidden)
        for option in ("--settings", "--pythonpath"):
            subparser.add_argument(option, **hidden)
        for option in ("--traceback", "--no-color", "--force-color", "--skip-checks"):
            subparser.add_argument(option, action="store_true", **hidden)


def clean(given: dict[str, Any]) -> Namespace:
    """Checked here rather than by the parser, which `call_command`'s keywords bypass."""
    if subcommand := given["subcommand"]:
        for option in _RUNNING:
            if given[option[2:].replace("-", "_")]:
                raise CommandError(f"{option} is for running jobs, not for {subcommand}.")
    cleaned = validation.clean({name: given.get(name) for name in _CHECKS}, _CHECKS, "option")
    return Namespace(**given | cleaned)


def _queues(given: Any) -> Mapping[str, int | None]:
    found: dict[str, int | None] = {}
    for part in ",".join([given] if isinstance(given, str) else given).strip(", ").split(","):
        name, colon, cap = map(str.strip, part.rpartition(":"))
        if not colon or cap[:1].isalpha():  # A name may have colons of its own.
            name, colon = part.strip(), ""
        if colon and not re.fullmatch("[1-9][0-9]{0,5}", cap):
            raise ValueError("must have caps of 1 or more, as in mail:5,default")
        if name in found:
            raise ValueError("must name each queue once")
        found[options.queue_name(name)] = int(cap) if colon else None
    if len(list(filter(None, found.values()))) > MAX_CAPS:
        raise ValueError(f"must have at most {MAX_CAPS} caps")
    return found


def _processes(given: Any) -> int | str:
    text = str(given).strip().lower()
    if text == "auto":
        return text
    if not re.fullmatch("[0-9]{1,4}", text) or not 1 <= int(text) <= 1000:
        raise ValueError("must be auto, or a whole number from 1 to 1000")
    return int(text)


def _trimmed(check: validation.Check) -> validation.Check:
    return lambda value: check(value.strip() if isinstance(value, str) else value)


_CHECKS: dict[str, validation.Check] = {
    "queues": _queues,
    "concurrency": validation.integer(1, 10_000),
    "processes": _processes,
    "max_jobs": validation.integer(1, 10**12),
    "max_memory": validation.integer(1, 10**9),
    "limit": validation.integer(1, 10**9),
    "queue": _trimmed(options.queue_name),
    "id": _trimmed(options.identifier),
    "from_step": _trimmed(journal.NAME),
    "ids": validation.several(_trimmed(options.identifier)),
    # An empty filter, as an unset shell variable gives, must not mean every job.
    "worker": _trimmed(options.worker_name),
    "search": _trimmed(validation.text(r"[^\0\ud800-\udfff]+", "some text")),
    "error": _trimmed(validation.text(r"[^\0\ud800-\udfff]+", "some text")),
}
