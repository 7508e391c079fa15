"""Date lookups and functions, such as `inserted_at__date` and `TruncHour`, on our columns.

SQLite and MySQL store times without a zone. Django assumes that they are in the connection's
zone, which is the database's TIME_ZONE, or the project's without USE_TZ. A `MomentField` is always
in UTC, so it is first converted to the zone that Django assumes.
"""

from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections, models

from django_moul import compat, conf, patches
from django_moul.fields import MomentField
from django_moul.patches import Method


def install() -> None:
    # A router is not asked, since at start-up it may have no answer, for want of a tenant.
    routable = list(connections) if settings.DATABASE_ROUTERS else [DEFAULT_DB_ALIAS]
    chosen = conf.parse().database
    patches.date_functions([chosen] if chosen else routable, _in_connection_zone, _without_range)


class _InConnectionZone(models.Func):
    output_field = models.DateTimeField()

    def as_sqlite(self, compiler: Any, connection: Any, **context: Any) -> Any:
        sql, params = compiler.compile(self.source_expressions[0])
        return compat.sqlite_time_in_zone(sql, params, connection.timezone_name)

    def as_mysql(self, compiler: Any, connection: Any, **context: Any) -> Any:
        """Many servers lack the tables of zones. There, today's offset is the nearest we get."""
        sql, params = compiler.compile(self.source_expressions[0])
        zone = connection.timezone_name
        offset = datetime.now(ZoneInfo(zone)).isoformat()[-len("+00:00") :]
        converted = f"CONVERT_TZ({sql}, '+00:00', %s)"
        return f"COALESCE({converted}, {converted})", (*params, zone, *params, offset)


def _in_connection_zone(original: Method) -> Method:
    def as_sql(function: Any, compiler: Any, connection: Any, **context: Any) -> Any:
        source = function.lhs
        is_truncated = isinstance(source, compat.TruncBase)  # Its zone has been dealt with.
        is_utc = isinstance(source.output_field, MomentField) and not is_truncated
        if is_utc and connection.timezone_name not in ("UTC", None):
            function = function.copy()
            function.set_source_expressions([_InConnectionZone(source)])
        return original(function, compiler, connection, **context)

    return as_sql


def _without_range(original: Method) -> Method:
    """Django compares a year by a range of times in the connection's zone, but ours are in UTC."""

    def as_sql(lookup: Any, compiler: Any, connection: Any) -> Any:
        year = lookup.lhs
        if isinstance(year.lhs.output_field, MomentField):
            as_numbers = year.output_field.get_lookup(lookup.lookup_name)
            return compiler.compile(as_numbers(year, lookup.rhs))
        return original(lookup, compiler, connection)

    return as_sql
