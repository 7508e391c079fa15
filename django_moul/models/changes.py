"""A `save()` that writes only what the caller has changed."""

from collections.abc import Iterable
from functools import cache
from typing import Any, Self

from django.db import models

from django_moul import serialization


class SavesChanges(models.Model):
    """Django's `save()` writes every column, and so would undo what a node has written since the
    instance was read: a completed job would become available, and run again.
    """

    _stored: dict[str, Any] | None = None  # The columns as last read or written, JSON as its text.

    class Meta:
        abstract = True

    def save(self, **options: Any) -> None:
        stored = self._stored
        is_same_row = (
            stored is not None
            and stored.get(self._meta.pk.attname) == self.pk
            and options.get("using") in (None, self._state.db)
            and not options.get("force_insert")
        )
        if stored and is_same_row and options.get("update_fields") is None:
            now = self._columns().items()
            changed = [name for name, value in now if name not in stored or stored[name] != value]
            options["update_fields"] = changed
        super().save(**options)
        self._remember(options.get("update_fields"))

    @classmethod
    def from_db(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().from_db(*args, **kwargs)
        instance._stored = instance._columns()
        return instance

    def refresh_from_db(  # type: ignore[override]
        self, using: str | None = None, fields: Iterable[str] | None = None, **options: Any
    ) -> None:
        fields = None if fields is None else list(fields)
        super().refresh_from_db(using, fields, **options)
        self._remember(fields)

    def _remember(self, names: Iterable[str] | None) -> None:
        columns = self._columns()
        if names is not None:
            columns = {name: columns[name] for name in names if name in columns}
        self._stored = (self._stored or {}) | columns

    def _columns(self) -> dict[str, Any]:
        """The loaded values. JSON is taken as text, since a list or dict can change in place."""
        loaded = vars(self)
        names, json_names = _column_names(type(self))
        columns = {name: loaded[name] for name in names if name in loaded}
        for name in json_names:
            value = columns.get(name)
            if value is not None and not hasattr(value, "resolve_expression"):
                columns[name] = serialization.dumps(value)
        return columns


@cache
def _column_names(model: type[models.Model]) -> tuple[list[str], list[str]]:
    """All of a model's columns, and those that hold JSON."""
    fields = model._meta.concrete_fields
    json_fields = [field for field in fields if isinstance(field, models.JSONField)]
    return [field.attname for field in fields], [field.attname for field in json_fields]
