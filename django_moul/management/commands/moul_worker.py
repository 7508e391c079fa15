import os
import pkgutil
import sys
from argparse import RawDescriptionHelpFormatter
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import (
    BaseCommand,
    CommandError,
    CommandParser,
    DjangoHelpFormatter,
)
from django.db import DEFAULT_DB_ALIAS, Error, connections
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder

from django_moul import migrations, validation
from django_moul.exceptions import MoulError
from django_moul.management import actions, arguments, flows, listing, reports, running
from django_moul.management.terminal import printable
from django_moul.models import Job, alias

SUBCOMMANDS = {
    None: running.run,
    "list": listing.list_jobs,
    "list-failed": listing.list_failed,
    "steps": flows.list_steps,
    "retry": actions.retry,
    "cancel": actions.cancel,
    "pause": actions.pause,
    "resume": actions.resume,
    "schedules": reports.list_schedules,
    "status": reports.status,
    "health": reports.health,
}


class HelpFormatter(DjangoHelpFormatter, RawDescriptionHelpFormatter):
    pass


class Parser(CommandParser):
    def error(self, message: str) -> Any:
        """One line, without the usage that would bury it."""
        if self.called_from_command_line:
            # The value of a mistyped option is taken for a subcommand, and reported as one.
            typed = (word.partition("=")[0] for word in sys.argv[2:3] if word.startswith("--"))
            known = self._option_string_actions
            if "invalid choice" in message and (wrong := next(typed, "--help")) not in known:
                message = f"Unknown option {wrong!r}.{validation.hint(wrong, known)}"
            self.exit(2, f"{self.prog}: {printable(message)} (see --help)\n")
        super().error(message)


class Command(BaseCommand):
    help = "Run background jobs or, with a subcommand, look after them."
    # The other checks import every URL and view, which would cost each node time and memory.
    requires_system_checks = ["moul"]

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        example = arguments.EXAMPLE.format("--queues mail:5,default --processes 2")
        kwargs |= {"epilog": example, "formatter_class": HelpFormatter}
        return super().create_parser(prog_name, subcommand, **kwargs)

    def add_arguments(self, parser: CommandParser) -> None:
        parser.__class__ = Parser  # Django offers no other way to choose it.
        arguments.declare(parser)

    def handle(self, *args: str, **options: Any) -> None:
        try:
            given = arguments.clean(options)
            if not running.is_node():
                _check_migrations()
                self.check(tags=["moul_tables"], databases=[alias()])
            SUBCOMMANDS[given.subcommand](self, given)
            self.stdout.flush()
        except (MoulError, ImproperlyConfigured) as error:
            raise CommandError(printable(str(error))) from error
        except Error as error:
            why = printable(" ".join(str(error).split()))
            raise CommandError(f"Cannot use the database {alias()!r}: {why}") from error
        except BrokenPipeError:  # `| head` has seen enough; Python would flush again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _check_migrations() -> None:
    """By name alone: Django's own check imports every migration of every app."""
    connection, label = connections[alias()], Job._meta.app_label
    is_ready = Job._meta.db_table in connection.introspection.table_names()
    if is_ready and MigrationLoader.migrations_module(label)[0] == migrations.__name__:
        applied = MigrationRecorder(connection).migration_qs.filter(app=label)
        shipped = {module.name for module in pkgutil.iter_modules(migrations.__path__)}
        is_ready = shipped <= set(applied.values_list("name", flat=True))
    if not is_ready:
        option = "" if alias() == DEFAULT_DB_ALIAS else f" --database {alias()}"
        raise CommandError(f"{label} has unapplied migrations. Run: manage.py migrate{option}")
