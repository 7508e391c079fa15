"""A site that does random things with its databases, and writes down all that it can see.

It imports nothing of django-moul, so that it runs the same with the app and without it.
"""

import json
import logging
import os
import random
import re
import sqlite3
import sys
from contextlib import suppress
from copy import deepcopy
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path

import django
from django.conf import settings
from django.db import Error, connections, models, transaction
from django.db.models import F, functions
from django.http import HttpResponse
from django.test import Client
from django.urls import path

THREAD_ID = re.compile(r"\d{10,}")  # Django puts it in the names of savepoints and cursors.

seen = []


class Tracing(sqlite3.Connection):
    """It calls the driver's class by name, and not through `super()`."""

    def __init__(self, *args, **kwargs):
        sqlite3.Connection.__init__(self, *args, **kwargs)
        seen.append("opened")

    def commit(self):
        seen.append("committed")
        sqlite3.Connection.commit(self)


def open_by_function(*args, **kwargs):
    return Tracing(*args, **kwargs)


def sqlite(name, engine="django.db.backends.sqlite3", **options):
    return {"ENGINE": engine, "NAME": name, "OPTIONS": options}


def usual_site(server):
    databases = {"default": server or sqlite("site"), "other": sqlite("other")}
    return {"DATABASES": databases, "TIME_ZONE": "UTC"}


def awkward_site(server):
    databases = {
        "default": server or sqlite("site", init_command="PRAGMA journal_mode=WAL"),
        # One of these may lock the other out, with us or without, and should not wait to say so.
        "shared": sqlite("one file", timeout=0),
        "shared by URI": sqlite("file:one%20file?cache=private", timeout=0),
        "class": sqlite("class", factory=Tracing),
        "function": sqlite("function", factory=open_by_function),
        "backend": sqlite("backend", "tests.host.counting"),
        "cipher": sqlite("cipher", "tests.host.cipher"),
        "memory": sqlite(":memory:", transaction_mode="EXCLUSIVE"),
    }
    return {
        "DATABASES": {name: each | {"ATOMIC_REQUESTS": True} for name, each in databases.items()},
        "USE_TZ": False,
        "TIME_ZONE": "Asia/Tokyo",
    }


def define_models():
    global Note, Copy

    class Note(models.Model):
        number = models.IntegerField(primary_key=True)
        value = models.IntegerField(default=0)
        at = models.DateTimeField()

        class Meta:
            app_label = "host"

    class Copy(models.Model):
        value = models.IntegerField()

        class Meta:
            app_label = "host"


class Visitor:
    """Each action is given an alias. Those in BLOCKS do further actions inside themselves."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.depth = 0

    def act(self, alias=None):
        alias = alias or self.random.choice(list(connections))
        action = self.random.choice(self.SIMPLE + self.BLOCKS * (self.depth < 3))
        self.depth += 1
        try:
            outcome = repr(action(self, alias))
        except (Error, ZeroDivisionError) as error:
            # We add advice to one of SQLite's messages.
            outcome = f"{type(error).__name__}: {error}".partition(". This transaction read")[0]
            outcome = THREAD_ID.sub("", outcome)
        self.depth -= 1
        seen.append([action.__name__, alias, outcome, connections[alias].needs_rollback])

    def act_and_perhaps_fail(self, alias):
        for _ in range(self.random.randrange(4)):
            self.act(self.random.choice([alias, None]))
        if self.random.random() < 0.3:
            raise ZeroDivisionError

    def moment(self):
        """Near the turn of a year, where zones disagree about the date."""
        moment = datetime(2031, 1, 1) + timedelta(minutes=self.random.randrange(-900, 900))
        return moment.replace(tzinfo=UTC) if settings.USE_TZ else moment

    def notes(self, alias):
        return Note.objects.using(alias).order_by("number")

    def create(self, alias):
        return self.notes(alias).create(number=self.random.randrange(30), at=self.moment()).pk

    def update(self, alias):
        chosen = self.notes(alias).filter(number__gt=self.random.randrange(30))
        return chosen.update(value=F("value") + 1)

    def delete(self, alias):
        return self.notes(alias).filter(number=self.random.randrange(30)).delete()

    def read(self, alias):
        return list(self.notes(alias).values_list()), Copy.objects.using(alias).count()

    def look_up_dates(self, alias):
        moment = self.moment()
        values = {"year": 2031, "year__lt": 2031, "iso_year__gte": 2031, "date": moment.date()}
        lookup, value = self.random.choice([*values.items(), ("hour__gt", moment.hour)])
        function = self.random.choice([functions.TruncHour, functions.ExtractDay])
        chosen = self.notes(alias).filter(**{f"at__{lookup}": value})
        return list(chosen.values_list("number", function("at")))

    def run_sql(self, alias):
        statements = [
            "SELECT number FROM host_note ORDER BY number",
            "/* why */ update host_note set value = value + 1",
            "WITH a AS (SELECT 'delete ' AS word) SELECT word FROM a",
            "DELETE FROM host_copy WHERE value < 0 RETURNING value",
            "INSERT INTO host_copy (value) VALUES (-1), (-1), (-1) RETURNING value",
            "SELECT nothing_at_all FROM host_note",
        ]
        with connections[alias].cursor() as cursor:
            cursor.execute(self.random.choice(statements))
            if not cursor.description:
                return cursor.rowcount
            loop = iter(cursor)  # Once nothing refers to it, it closes the cursor.
            rows = [cursor.fetchone(), cursor.fetchmany(2), *islice(loop, 1), cursor.fetchall()]
            return rows, cursor.fetchone(), cursor.rowcount, cursor.description[0][0]

    def run_many(self, alias):
        with connections[alias].cursor() as cursor:
            cursor.executemany("INSERT INTO host_copy (value) VALUES (%s)", [(1,), (2,)])
            return cursor.rowcount

    def iterate(self, alias):
        """SQLite does not say whether a read sees rows that change ahead of it, so none does."""
        numbers = []
        for note in self.notes(alias).iterator(chunk_size=self.random.randint(1, 3)):
            numbers.append(note.number)
            if self.random.random() < 0.3:
                with transaction.atomic(alias):
                    Copy.objects.using(alias).create(value=note.value)
                    transaction.set_rollback(self.random.random() < 0.3, alias)
            elif self.random.random() < 0.3:
                note.save()
        return numbers

    def hook(self, alias):
        name = self.random.random()
        transaction.on_commit(lambda: seen.append(["hook ran", name]), alias)

    def reconnect(self, alias):
        if not connections[alias].in_atomic_block:
            connections[alias].close()

    def log(self, alias):
        logging.getLogger("site").log(self.random.choice([10, 20, 30]), alias)

    def atomic(self, alias):
        with transaction.atomic(alias, savepoint=self.random.random() < 0.8):
            self.act_and_perhaps_fail(alias)

    def request(self, alias):
        method = self.random.choice(["GET", "POST", "HEAD", "DELETE"])
        url = self.random.choice(["/atomic/", "/exempt/"])
        return Client().generic(method, url, visitor=self, alias=alias).status_code

    SIMPLE = [create, create, update, delete, read, look_up_dates, run_sql, run_many, iterate]
    SIMPLE += [hook, reconnect, log]
    BLOCKS = [atomic, atomic, request, request]


def view(request):
    request.META["visitor"].act_and_perhaps_fail(request.META["alias"])
    return HttpResponse()


urlpatterns = [
    path("atomic/", view),
    path("exempt/", transaction.non_atomic_requests(lambda request: view(request))),
]


class Recording(logging.Handler):
    def emit(self, record):
        seen.append([record.name, record.levelname, record.getMessage(), sorted(vars(record))])


def record_statement(execute, sql, params, many, context):
    text = sql.replace("BEGIN IMMEDIATE", "BEGIN")  # The one change that the manual announces.
    seen.append([THREAD_ID.sub("", text), repr(params)])
    return execute(sql, params, many, context)


def describe(connection):
    connection.ensure_connection()
    facts = [isinstance(connection.connection, Tracing), getattr(connection, "noted", None)]
    if connection.vendor == "sqlite":
        for pragma in ("journal_mode", "synchronous", "foreign_keys", "cipher_version"):
            facts.append(connection.connection.execute(f"PRAGMA {pragma}").fetchall())
    return facts


def main(given):
    os.chdir(given["folder"])
    chosen = globals()[given["site"]](given["server"])
    settings.configure(INSTALLED_APPS=given["apps"], ROOT_URLCONF=__name__, **chosen)
    as_written = deepcopy(connections.settings)
    django.setup()
    define_models()
    logging.getLogger().addHandler(Recording())
    logging.getLogger("django").handlers.clear()
    for connection in connections.all():
        if connection.alias != "shared by URI":
            with connection.schema_editor() as editor:
                editor.create_model(Note)
                editor.create_model(Copy)
        connection.execute_wrappers.append(record_statement)
    try:
        for seed in range(given["cases"]):
            seen.append(f"seed {seed}")
            Visitor(seed).act()
        seen.extend([each.alias, Visitor(0).read(each.alias)] for each in connections.all())
        seen.extend([each.alias, describe(each)] for each in connections.all())
    finally:
        with suppress(Error), connections["default"].schema_editor() as editor:
            editor.delete_model(Note)
            editor.delete_model(Copy)
        connections.close_all()
    seen.append({"settings are as written": connections.settings == as_written})
    seen.append({file.name: is_plain_text(file) for file in sorted(Path().iterdir())})
    Path("seen.json").write_text(json.dumps(seen, default=repr))


def is_plain_text(file):
    return file.read_bytes().startswith(b"SQLite format 3")


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
