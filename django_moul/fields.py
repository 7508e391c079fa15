"""Columns and indexes that behave alike on every database."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import msgspec
from django.conf import settings
from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.expressions import Col
from django.db.models.fields.json import JSONExact

from django_moul import compat, serialization

if TYPE_CHECKING:
    CharField = models.CharField[Any, Any]
    DateTimeField = models.DateTimeField[Any, Any]
    TextField = models.TextField[Any, Any]
else:
    CharField, DateTimeField, TextField = models.CharField, models.DateTimeField, models.TextField

STORED_APART = '"stored apart"'  # In a job's `args` column, in place of long arguments.
UNNUMBERED = 2**63 - 1  # In an event's `number` column, where it sorts after every real number.


class NameField(CharField):
    """Text that compares byte by byte: MySQL would ignore case, and PostgreSQL sort slowly."""

    def db_type(self, connection: BaseDatabaseWrapper) -> str | None:
        if connection.vendor == "postgresql":
            # Spelt "varchar", a key gets a second index for LIKE, which this collation never needs.
            return f"character varying({self.max_length})"
        return super().db_type(connection)

    def db_parameters(self, connection: BaseDatabaseWrapper) -> Any:
        collation = {"mysql": "utf8mb4_bin", "postgresql": "C"}.get(connection.vendor)
        return {**super().db_parameters(connection), "collation": collation}


class AnyTextField(TextField):
    """Text of any length and script, even in a MySQL database whose default is narrower."""

    def db_type(self, connection: BaseDatabaseWrapper) -> str:
        return _text_type(connection)


def _text_type(connection: BaseDatabaseWrapper) -> str:
    return "longtext COLLATE utf8mb4_bin" if connection.vendor == "mysql" else "text"


class MomentField(DateTimeField):
    """A time stored in UTC even without USE_TZ, so that a clock change moves no job."""

    def get_db_prep_value(
        self, value: Any, connection: BaseDatabaseWrapper, prepared: bool = False
    ) -> Any:
        value = value if prepared else self.get_prep_value(value)
        if not isinstance(value, datetime):
            return value
        value = value.astimezone(UTC)
        return value if connection.vendor == "postgresql" else str(value.replace(tzinfo=None))

    def from_db_value(
        self, value: datetime | None, expression: object, connection: BaseDatabaseWrapper
    ) -> datetime | None:
        # Django has already put a truncated time into the zone that was asked for.
        is_settled = connection.vendor == "postgresql" or isinstance(expression, compat.TruncBase)
        if value is None or is_settled:
            return value
        return as_django_time(value.replace(tzinfo=UTC))


def as_django_time(moment: datetime) -> datetime:
    """Aware under USE_TZ and local without it, like every other time in the project."""
    return moment if settings.USE_TZ else datetime.fromtimestamp(moment.timestamp())


class _JSONColumn(Col):
    """On PostgreSQL the column is text, and Django's JSON lookups need it as jsonb."""

    def as_postgresql(self, compiler: Any, connection: BaseDatabaseWrapper) -> Any:
        sql, params = self.as_sql(compiler, connection)
        return f"{sql}::jsonb", params


class _ArgumentsColumn(_JSONColumn):
    """A job's arguments, wherever they are stored. See `db/sqlite/`."""

    def as_sqlite(self, compiler: Any, connection: BaseDatabaseWrapper) -> Any:
        column, params = self.as_sql(compiler, connection)
        job_id, _ = self.target.model._meta.pk.get_col(self.alias).as_sql(compiler, connection)
        apart = f"SELECT apart.args FROM moul_long_arguments apart WHERE apart.job_id = {job_id}"
        return f"CASE {column} WHEN '{STORED_APART}' THEN ({apart}) ELSE {column} END", params


class JSONTextField(models.JSONField):
    """JSON kept as written, since native JSON types reorder keys and rewrite numbers."""

    def db_type(self, connection: BaseDatabaseWrapper) -> str:
        return _text_type(connection)

    def db_check(self, connection: BaseDatabaseWrapper) -> None:
        return None

    def get_col(self, alias: str, output_field: Any = None) -> Col:
        column = _ArgumentsColumn if self._may_be_stored_apart() else _JSONColumn
        return column(alias, self, output_field)

    def _may_be_stored_apart(self) -> bool:
        """True of `Job.args`, also in a migration, unless that runs before the other table exists.

        A field class of its own would be plainer, but SQLite would copy the table to change to it.
        """
        meta = self.model._meta
        is_arguments = (meta.db_table, self.name) == ("moul_job", "args")
        return is_arguments and "longarguments" in meta.apps.all_models[meta.app_label]

    def select_format(self, compiler: Any, sql: str, params: Any) -> Any:
        """Read the text itself, since the cast that lookups need would reorder its keys."""
        return sql.removesuffix("::jsonb"), params

    def from_db_value(self, value: Any, expression: Any, connection: BaseDatabaseWrapper) -> Any:
        """Read with msgspec, which wrote it and is several times as quick as Django's decoder."""
        if isinstance(value, str):
            try:
                return serialization.loads(value)
            except msgspec.DecodeError:
                pass  # A key's lookup may give bare text, which Django knows what to do with.
        return super().from_db_value(value, expression, connection)

    def get_db_prep_value(
        self, value: Any, connection: BaseDatabaseWrapper, prepared: bool = False
    ) -> Any:
        return value if hasattr(value, "as_sql") else serialization.dumps(value)


@JSONTextField.register_lookup
class _Exact(JSONExact):
    def process_lhs(self, compiler: Any, connection: BaseDatabaseWrapper, lhs: Any = None) -> Any:
        sql, params = super().process_lhs(compiler, connection, lhs)
        # Django passes the other side through this function, which changes its spacing.
        return f"JSON_EXTRACT({sql}, '$')" if connection.vendor == "mysql" else sql, params


class AsWritten(models.Func):
    """A JSON column's text. On MySQL a cast would lose its collation."""

    template = "%(expressions)s"
    output_field = models.TextField()

    def as_postgresql(self, compiler: Any, connection: BaseDatabaseWrapper) -> Any:
        sql, params = self.as_sql(compiler, connection)
        return sql.removesuffix("::jsonb"), params


class PartialIndex(models.Index):
    """An index of the rows that match `only`. MySQL has none, so there it covers every row.

    The condition is kept apart from Django's own, which would warn and skip the index there.
    """

    def __init__(self, *, only: models.Q, **options: Any) -> None:
        super().__init__(**options)
        self.only = only

    def deconstruct(self) -> Any:
        path, args, options = super().deconstruct()
        return path, args, {**options, "only": self.only}

    def create_sql(self, model: Any, schema_editor: Any, using: str = "", **options: Any) -> Any:
        if schema_editor.connection.features.supports_partial_indexes:
            index = models.Index(name=self.name, fields=self.fields, condition=self.only)
        else:
            leading = sorted(self.only.referenced_base_fields - set(self.fields))
            index = models.Index(name=self.name, fields=[*leading, *self.fields])
        return index.create_sql(model, schema_editor, using, **options)
