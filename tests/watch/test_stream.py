"""Whatever runs again, a stream reads as if everything had run once."""

import asyncio
import os
import random
import sys
from contextlib import suppress

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import transaction

from django_moul import InvalidJob, Snooze, current_job, emit, worker
from django_moul.models import Chunk
from django_moul.testing import drain
from testproject.shop.models import Product
from tests.watch.support import Reader

pytestmark = pytest.mark.django_db


def say(*words):
    for word in words:
        current_job().stream(word)


def test_a_long_stream_comes_in_pages_before_the_job_counts_as_finished(client):
    @worker
    async def count():
        say(None, *range(600))

    reader = Reader(client, count.enqueue())
    drain()
    assert reader.read_once().items() >= {"more": True, "finished": False}.items()
    assert reader.read() == [None, *range(600)]
    assert reader.read_once()["finished"]


def test_a_chunk_that_cannot_be_stored_is_refused(client):
    @worker
    def send():
        with pytest.raises(InvalidJob, match="may be 65,536 bytes of JSON, and this one is 65,538"):
            say("é" * 32_768)
        for value in (object(), float("nan")):
            with pytest.raises(InvalidJob, match="The chunk"):
                say(value)
        say("é" * 32_767)

    job = send.enqueue()
    drain()
    job.get_result(0)
    assert Reader(client, job).read() == ["é" * 32_767]


def test_a_batch_handler_cannot_stream():
    @worker
    def one(number): ...

    @one.batch(size=2, wait=1)
    def many(items):
        say("for whom?")

    one.enqueue(1)
    one.enqueue(2)
    with pytest.raises(InvalidJob, match=r"stream\(\) belongs to one job"):
        drain()


def test_chunks_are_withdrawn_even_if_the_next_run_sends_none(client):
    words = ["one", "two"]

    @worker(max_attempts=1)
    def once():
        if words:
            say(words.pop(0), words.pop(0))
            raise ValueError

    job = once.enqueue()
    reader = Reader(client, job)
    drain(raise_errors=False)
    assert reader.read() == ["one", "two"]
    job.retry()
    drain()
    assert (reader.read(), reader.resets) == ([], 1)


def test_a_failed_steps_chunks_go_when_the_handler_goes_on(client):
    def ask(answer, fails):
        say(answer)
        if fails:
            raise ConnectionError

    @worker
    def flow():
        job = current_job()
        say("Answer:")
        for name, answer in [("best", "a"), ("best", "b"), ("fallback", "c")]:
            with suppress(ConnectionError):
                job.step(name, ask, answer, fails=name == "best")
        job.wait_for("thanks", "thanks")

    reader = Reader(client, flow.enqueue())
    drain()
    assert reader.read() == ["Answer:", "c"]
    emit("thanks")
    drain()
    assert (reader.read(), reader.resets) == (["Answer:", "c"], 0)


def test_what_is_said_about_a_failure_is_said_once(client):
    snoozes = [Snooze(0)]

    def fall_back():
        if snoozes:
            raise snoozes.pop()

    @worker
    def flow():
        try:
            current_job().step("divide", divmod, 1, 0)
        except ZeroDivisionError:
            say("Sorry.")
            current_job().step("fall back", fall_back)

    job = flow.enqueue()
    drain()
    job.get_result(0)
    assert Reader(client, job).read() == ["Sorry."]


def test_of_steps_side_by_side_only_the_unfinished_one_is_withdrawn(client):
    async def spell(word):
        for letter in word:
            say(letter)
            await asyncio.sleep(0)
        if word.isupper() and current_job().attempt == 1:
            raise ConnectionError

    @worker(backoff=lambda attempt: 0)
    async def flow():
        await asyncio.gather(*(current_job().astep(word, spell, word) for word in ("abc", "XYZ")))

    job = flow.enqueue()
    drain(raise_errors=False)
    job.get_result(0)
    assert "".join(Reader(client, job).read()) == "abcXYZ"


def test_a_restart_a_retry_from_a_step_and_a_deletion_each_take_their_chunks(client):
    runs = iter(range(9))

    @worker
    def flow(is_first):
        job = current_job()
        for name in ("a", "b"):
            job.step(name, lambda name=name: say(f"{name}{next(runs)}"))
        if is_first:
            job.wait_for("go", "go")
            job.restart(False)

    job = flow.enqueue(True)
    reader = Reader(client, job)
    drain()
    assert reader.read() == ["a0", "b1"]
    emit("go")
    drain()
    assert reader.read() == ["a2", "b3"]
    job.retry(from_step="b")
    drain()
    assert (reader.read(), reader.resets) == (["a2", "b4"], 2)
    job.delete()
    assert not Chunk.objects.exists()


def test_a_walk_that_resumes_keeps_the_chunks_of_its_finished_pages(client):
    Product.objects.bulk_create(Product(name=name, cents=1) for name in "abcde")
    snoozes = [Snooze(0)]

    def visit(product):
        say(product.name)
        if product.name == "d" and snoozes:
            raise snoozes.pop()

    @worker
    def walk():
        say("<")
        current_job().each("products", Product.objects.all(), visit, size=2)
        say(">")

    reader = Reader(client, walk.enqueue())
    drain()
    assert "".join(reader.read()) == "<abcde>"


def test_a_chunk_rolls_back_with_its_transaction(client):
    @worker
    def send():
        with suppress(ValueError), transaction.atomic():
            say("regretted")
            raise ValueError
        say("meant")

    reader = Reader(client, send.enqueue())
    drain()
    assert reader.read() == ["meant"]


def test_chunks_from_a_sync_handlers_own_event_loop_are_all_stored(client):
    async def talk():
        say("one", "two")

    @worker
    def send():
        async_to_sync(talk)()
        say("three")
        async_to_sync(talk)()

    reader = Reader(client, send.enqueue())
    drain()
    assert reader.read() == ["one", "two", "three", "one", "two"]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="It needs eager tasks.")
def test_an_async_handlers_chunks_do_not_wait_behind_its_next_sync_call(client):
    @worker
    async def search():
        seen = []
        for word in ("Searching", "Still searching"):
            say(word, "…")
            seen.append(await sync_to_async(reader.read)())
        return seen

    job = search.enqueue()
    reader = Reader(client, job)
    drain()
    assert job.get_result(0) == [["Searching", "…"], ["Searching", "…", "Still searching", "…"]]


@pytest.mark.oracle
@pytest.mark.parametrize("is_async", [False, True])
def test_a_flow_that_is_cut_short_at_random_reads_as_one_that_was_not(client, is_async):
    def tell(number):
        for word in (2 * number, 2 * number + 1):
            say(word)
            if rng.random() < 0.15:
                raise Snooze(0)

    async def atell(number):
        tell(number)

    def flow(script):
        job = current_job()
        for number, kind in enumerate(script):
            if rng.random() < 0.3:
                reader.read_once()
            if kind == "step":
                job.step(f"{number}", tell, number)
            elif kind == "wait":
                job.wait_for(f"{number}", job.id)
            else:
                tell(number)

    async def aflow(script):
        job = current_job()
        for number, kind in enumerate(script):
            if kind == "step":
                await job.astep(f"{number}", atell, number)
            elif kind == "wait":
                await job.await_for(f"{number}", job.id)
            else:
                tell(number)

    handler = worker(aflow if is_async else flow)
    for seed in range(int(os.environ.get("ORACLE_CASES", 10))):
        rng = random.Random(seed)
        script = rng.choices(["step", "wait", "outside"], k=6)
        job = handler.enqueue(script)
        reader = Reader(client, job)
        whole = [word for word in range(12) if script[word // 2] != "wait"]
        while not reader.read_once()["finished"]:
            assert reader.chunks == whole[: len(reader.chunks)], seed
            emit(job.id)
            drain()
        assert reader.chunks == whole, seed
        assert Reader(client, job).read() == whole, seed
