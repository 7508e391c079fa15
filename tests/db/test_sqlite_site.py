"""A SQLite site's own code, which must work beside a worker as it does without one."""

import random
import sqlite3
import subprocess
import tracemalloc
from contextlib import closing

import pytest
from django.contrib import admin
from django.contrib.auth.models import Group, User
from django.db import OperationalError, connection, connections, transaction
from django.db.models import F
from django.http import HttpResponse
from django.test import Client
from django.urls import path

from django_moul import enqueue_many, worker
from tests.app.models import Counter
from tests.app.workers import echo
from tests.engine.support import all_complete
from tests.events import happened, record, until
from tests.internals import aliases

pytestmark = [pytest.mark.on("sqlite"), pytest.mark.urls(__name__)]


def add_one(name):
    """Read, and then write."""
    counter = Counter.objects.get(name=name)
    counter.value += 1
    counter.save()


@worker(max_attempts=1)
def add_in_a_transaction():
    with transaction.atomic():
        add_one("jobs")


@worker(max_attempts=1)
def loop_and_write():
    for group in Group.objects.iterator(chunk_size=2):
        group.save()
        echo.enqueue(group.pk)


def order(request):
    with transaction.atomic():
        add_one("orders")
    add_in_a_transaction.enqueue()
    return HttpResponse()


def count_visit(request):
    Counter.objects.filter(name="visits").update(value=F("value") + 1)
    transaction.on_commit(transaction.atomic(lambda: add_one("hooks")))
    return HttpResponse()


def read_and_write_around_a_rival(request):
    Counter.objects.count()
    record("rival", wrote=rival_writes())
    Counter.objects.create(name="mine")
    return HttpResponse()


def read_beside_a_rival(request):
    Counter.objects.count()
    record("rival", wrote=rival_writes())
    return HttpResponse()


urlpatterns = [
    path("admin/", admin.site.urls),
    path("order/", order),
    path("visit/", count_visit),
    path("read/", read_beside_a_rival),
    path("write/", read_and_write_around_a_rival),
    path(
        "cured/", transaction.non_atomic_requests(transaction.atomic(read_and_write_around_a_rival))
    ),
]


def rival_writes(name=None):
    """Commit from another connection, as a worker would, unless the write lock is taken."""
    with closing(sqlite3.connect(name or connection.settings_dict["NAME"], timeout=0)) as other:
        try:
            other.execute(f"PRAGMA user_version = {random.randrange(2**30)}")
        except sqlite3.OperationalError:
            return False
    return True


@pytest.fixture
def wal(transactional_db):
    """The journal mode that a worker leaves the file in."""
    with connection.cursor() as cursor:
        cursor.execute("PRAGMA journal_mode=WAL")


@pytest.fixture
def atomic_requests(wal, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    aliases.install()  # As at the start of a site that has this setting.
    connection.close()


def write_raw(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)


WRITES = {
    "save": lambda counter: counter.save(),
    "create": lambda counter: Group.objects.create(name=counter.name),
    "transaction": transaction.atomic(lambda counter: add_one(counter.name)),
    "enqueue": lambda counter: echo.enqueue(counter.name),
    "enqueue_many": lambda counter: enqueue_many([echo.prepare(), echo.prepare()]),
    "raw": lambda counter: write_raw("/* why */ with a as (select 1)\ndelete from auth_group"),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_loop_over_an_iterator_can_write_after_someone_else_has(wal, write):
    names = [f"{n:02}" for n in range(9)]
    Counter.objects.bulk_create(Counter(name=name) for name in names)
    seen = []
    for counter in Counter.objects.order_by("name").iterator(chunk_size=2):
        assert rival_writes()
        WRITES[write](counter)
        seen.append(counter.name)
    assert seen == names


NUMBERS = "WITH n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n LIMIT %s) SELECT {} FROM n, {}"


def test_a_raw_cursor_gives_every_row_however_it_is_read_and_holds_few_in_memory(wal):
    Counter.objects.create(name="only")
    with connection.cursor() as cursor:
        cursor.execute(NUMBERS.format("i, zeroblob(500)", "app_counter"), [30_000])
        rows = iter(cursor)
        found = [next(rows)]
        assert rival_writes()
        tracemalloc.start()
        echo.enqueue()
        kept, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        found += [next(rows), cursor.fetchone(), *cursor.fetchmany(2500), *cursor.fetchall()]
        assert cursor.fetchone() is None
        assert cursor.execute("SELECT 7").fetchall() == [(7,)]
    assert [row[0] for row in found] == list(range(30_000))
    assert kept < 30_000 * 500 / 4


def test_a_row_that_cannot_be_read_fails_its_reader_and_not_the_write(wal):
    Counter.objects.create(name="only")
    with connection.cursor() as cursor:
        cursor.execute(NUMBERS.format("json(IIF(i < 8, i, '{'))", "app_counter"), [9])
        echo.enqueue()
        with pytest.raises(OperationalError, match="malformed JSON"):
            cursor.fetchall()


@pytest.mark.parametrize(
    ("method", "url", "rival_wrote"),
    [("get", "/read/", True), ("post", "/write/", False), ("get", "/cured/", False)],
)
def test_under_atomic_requests_only_a_view_that_may_write_keeps_others_out(
    atomic_requests, client, method, url, rival_wrote
):
    assert getattr(client, method)(url).status_code == 200
    assert [event.wrote for event in happened("rival")] == [rival_wrote]
    with transaction.atomic():
        assert not rival_writes()


def test_a_get_that_reads_and_then_loses_to_another_writer_is_told_the_cure(
    atomic_requests, client
):
    with pytest.raises(OperationalError, match=r"database is locked.*non_atomic_requests"):
        client.get("/write/")


def use_the_sites_own_file():
    name = connection.settings_dict["NAME"]
    write_raw("PRAGMA journal_mode=WAL")
    with connections["default"].schema_editor() as editor:
        editor.create_model(Counter)
    Counter.objects.bulk_create(Counter(name=str(n)) for n in range(9))
    for counter in Counter.objects.iterator(chunk_size=2):
        assert rival_writes(name)
        counter.save()
    with transaction.atomic():
        assert not rival_writes(name)


def test_an_alias_that_holds_no_jobs_is_covered_too(site, tmp_path):
    own = {"ENGINE": site.database["ENGINE"], "NAME": str(tmp_path / "own")}
    databases = {"default": own | {"ATOMIC_REQUESTS": True}, "jobs": site.database}
    process = site.call(use_the_sites_own_file, DATABASES=databases, MOUL={"DATABASE": "jobs"})
    assert process.wait(30) == 0


@pytest.mark.parametrize("is_atomic", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_mix_of_views_saves_logins_and_loops_beside_a_drain_has_no_error(
    site, monkeypatch, is_atomic
):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", is_atomic)
    aliases.install()
    connection.close()
    User.objects.create_superuser("ann", password="secret")
    groups = Group.objects.bulk_create(Group(name=str(n)) for n in range(6))
    Counter.objects.bulk_create(Counter(name=n) for n in ("jobs", "orders", "visits", "hooks"))
    client = Client()

    def log_in():
        client.logout()
        form = {"username": "ann", "password": "secret", "next": "/admin/"}
        assert client.post("/admin/login/", form).status_code == 302

    def save_in_the_admin():
        url = f"/admin/auth/group/{groups[0].pk}/change/"
        assert client.post(url, {"name": "saved"}).url == "/admin/auth/group/"

    actions = {
        "log in": log_in,
        "save": save_in_the_admin,
        "list": lambda: client.get("/admin/auth/group/"),
        "order": lambda: client.post("/order/"),
        "visit": lambda: client.get("/visit/"),
        "loop": loop_and_write.function,
        "loop in a job": loop_and_write.enqueue,
    }
    log_in()
    process = site.worker(DATABASES={"default": site.database | {"ATOMIC_REQUESTS": is_atomic}})
    echo.enqueue().get_result(30)
    chosen = random.Random(12).choices(list(actions), k=50)
    for action in chosen:
        enqueue_many(add_in_a_transaction.prepare() for _ in range(8))
        actions[action]()
    all_complete()
    assert dict(Counter.objects.values_list()) == {
        "jobs": 8 * len(chosen) + chosen.count("order"),
        "orders": chosen.count("order"),
        "visits": chosen.count("visit"),
        "hooks": chosen.count("visit"),
    }
    assert "locked" not in process.output


def test_a_copy_of_the_main_file_is_whole_once_writes_or_the_worker_stop(site, tmp_path):
    def completed_in_a_copy():
        # In another process: closing the file in this one would drop its connection's locks.
        subprocess.run(["cp", site.database["NAME"], tmp_path / "copy"], check=True)
        with closing(sqlite3.connect(f"file:{tmp_path}/copy?immutable=1", uri=True)) as copy:
            try:
                return copy.execute("SELECT COUNT(completed_at) FROM moul_job").fetchone()[0]
            except sqlite3.DatabaseError:  # It was copied in the middle of a checkpoint.
                return None

    process = site.worker()
    echo.enqueue().get_result(30)
    enqueue_many(echo.prepare() for _ in range(30))
    all_complete()
    until(lambda: completed_in_a_copy() == 31, 10)
    echo.enqueue().get_result(30)
    assert process.stop() == 0
    assert completed_in_a_copy() == 32
