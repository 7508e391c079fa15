"""The rows that refer to jobs: our own, which go with their job, and the project's."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from django.db import connections, router
from django.db.models import DO_NOTHING, ForeignObjectRel, QuerySet

from django_moul.db import Database, chunks
from django_moul.models import Job, alias

IDS_PER_QUERY = 500  # An old SQLite takes fewer than a thousand parameters.

# Django knows only the tables on the search path, and each tenant may have a schema of its own.
_POSTGRESQL_KEYS = """SELECT conrelid::regclass::text, quote_ident(attname) FROM pg_constraint
    JOIN pg_attribute ON attrelid = conrelid AND attnum = conkey[1]
    WHERE confrelid = 'moul_job'::regclass AND has_table_privilege(conrelid, 'SELECT')"""


class Column(NamedTuple):
    """Where the project keeps ids of jobs. The names are quoted."""

    alias: str
    table: str
    name: str


def delete_own_rows(db: Database, ids: list[str]) -> None:
    for relation in filter(_is_ours, _relations()):
        table = relation.field.model._meta.db_table
        db.execute(f"DELETE FROM {table} WHERE {relation.field.column} @in_list", ids)


def referring_rows(ids: Iterable[str]) -> Iterator[tuple[ForeignObjectRel, QuerySet[Any]]]:
    """For each of the project's keys and each chunk of these jobs, the rows that refer to them."""
    relations = [relation for relation in _relations() if not _is_ours(relation)]
    for chunk in chunks(ids) if relations else ():
        for relation in relations:
            rows = relation.field.model._base_manager.using(alias())
            yield relation, rows.filter(**{f"{relation.field.attname}__in": chunk})


def keeping_columns(db: Database) -> set[Column]:
    """The project's keys whose rows would be deleted, changed or broken if their job were."""
    columns: set[Column] = set()
    for relation in _relations():
        field: Any = relation.field
        may_dangle = relation.on_delete is DO_NOTHING and not getattr(field, "db_constraint", False)
        if not (_is_ours(relation) or may_dangle):
            columns.update(_places_of(field))
    if db.connection.vendor == "postgresql":
        columns.update(Column(db.connection.alias, *key) for key in db.rows(_POSTGRESQL_KEYS))
    return columns


def kept_by(columns: Iterable[Column], ids: list[str]) -> set[str]:
    """Which of these jobs any of the columns holds. This runs none of the project's code."""
    kept: set[str] = set()
    for database_alias, table, name in columns:
        with connections[database_alias].cursor() as cursor:
            for some in chunks(ids, IDS_PER_QUERY):
                listed = ", ".join(["%s"] * len(some))
                sql = f"SELECT DISTINCT {name} FROM {table} WHERE {name} IN ({listed})"
                cursor.execute(sql, some)
                kept.update(job_id for (job_id,) in cursor.fetchall())
    return kept


def _places_of(field: Any) -> Iterator[Column]:
    """A row is where the router says, or beside its job if Django placed it by the relation."""
    table = field.model._meta.db_table
    column = field.local_related_fields[0].column
    for database_alias in {alias(), router.db_for_write(field.model)}:
        connection = connections[database_alias]
        if database_alias != alias() and not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()  # No request ends on this thread.
        if table in connection.introspection.table_names():
            quote = connection.ops.quote_name
            yield Column(database_alias, quote(table), quote(column))


def _relations() -> list[ForeignObjectRel]:
    return [
        relation
        for relation in Job._meta.get_fields(include_hidden=True)
        if isinstance(relation, ForeignObjectRel)
        and not relation.many_to_many  # Its table of pairs has a foreign key, which is among these.
    ]


def _is_ours(relation: ForeignObjectRel) -> bool:
    return relation.field.model._meta.app_label == Job._meta.app_label
