import enum
import tracemalloc
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from django.contrib.auth.models import AbstractUser, User
from django.http import QueryDict
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from django_moul import InvalidJob, Limit, Worker, current_job, enqueue, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.internals import registry

pytestmark = pytest.mark.django_db

calls = []


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Line:
    price: Decimal
    due: date | None = None


@dataclass
class Event:
    at: date | datetime
    by: UUID | str = ""


@dataclass
class Noted:
    note: Any = field(compare=False)


class Point(NamedTuple):
    x: int
    y: int


class Customer(pydantic.BaseModel):
    full_name: str = pydantic.Field(alias="fullName")
    since: date = date(2030, 1, 1)
    friends: list["Customer"] = []


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


ADA = Customer(fullName="Ada", since=date(2030, 1, 2), friends=[])
MIDNIGHT = datetime(2030, 1, 2)


def taking(annotation) -> Worker:
    def handler(value):
        calls.append(value)

    handler.__annotations__["value"] = annotation
    registry.workers.pop("taking", None)
    return worker(name="taking")(handler)


def arrives(annotation, value):
    taking(annotation).enqueue(value)
    assert drain() == 1
    return calls.pop()


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), 1)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (datetime, datetime(2030, 1, 2, 3, 4, 5, 6, UTC)),
        (datetime, datetime(2030, 1, 2, 3, 4)),
        (date, date(2030, 1, 2)),
        (timedelta, timedelta(hours=1)),
        (Decimal, Decimal("1.10")),
        (UUID, UUID(int=7)),
        (Colour, Colour.RED),
        (Path, Path("/srv/ü.txt")),
        (bytes, b"\0\xff"),
        (dict[int, str], {2: "b", 1: "a"}),
        (tuple[int, str], (1, "a")),
        (set[int], {1}),
        (Iterable[UUID], [UUID(int=7)]),
        (list[Line], [Line(Decimal("2.50"), date(2030, 1, 1))]),
        (dict[str, list[Path]] | None, {"a": [Path("b")]}),
        (Any, {"z": 1.0, "a": [10**30, 1e300, -0.0], "": None}),
        (Any, "\\u0000 %s ? 😀 '\""),
        (Any, nested(64)),
        ("OnlyForTypeCheckers", {"plain": "json"}),
        (AbstractUser, 7),
        (Point, Point(1, 2)),
        (str | UUID, "text"),
        (UUID | str, UUID(int=7)),
        (UUID | str, str(UUID(int=7))),
        (UUID | str | None, None),
        (date | datetime, MIDNIGHT),
        (datetime | date, MIDNIGHT.date()),
        (Colour | str, Colour.RED),
        (Path | str, Path("a")),
        (Line | Event, Event(MIDNIGHT)),
        (list[int] | list[date], [MIDNIGHT.date()]),
        (dict[int, tuple[UUID | str, ...]], {1: (UUID(int=7), str(UUID(int=7)))}),
        (list[Event], [Event(MIDNIGHT, UUID(int=7)), Event(MIDNIGHT.date(), "me")]),
        (list[AbstractUser] | None, [7]),
        (Customer, ADA),
        (dict[str, Customer] | None, {"a": Customer(fullName="Bo", friends=[ADA])}),
        (Login | Customer, ADA),
    ],
)
def test_a_value_arrives_as_it_was_sent(annotation, value):
    assert repr(arrives(annotation, value)) == repr(value)


def test_tuples_and_str_subclasses_arrive_plain():
    assert repr(arrives(Any, {"a": (1, (mark_safe("<b>"),))})) == "{'a': [1, ['<b>']]}"
    assert type(arrives(str, mark_safe("<b>"))) is str


def test_a_dict_subclass_that_reads_like_a_dict_arrives_plain_and_in_order():
    ordered = OrderedDict(a=1, b=2)
    assert repr(arrives(Any, ordered)) == "{'a': 1, 'b': 2}"
    ordered.move_to_end("a")
    with pytest.raises(InvalidJob, match="OrderedDict"):
        arrives(Any, ordered)


def test_what_a_pydantic_model_holds_privately_is_never_lost():
    class Cart(pydantic.BaseModel):
        items: int
        _coupon: str | None = None

    cart = Cart(items=2)
    assert arrives(Cart, cart) == cart
    cart._coupon = "half price"
    for annotation, value in [(Cart, cart), (list[Cart], [cart]), (Cart | Customer, cart)]:
        with pytest.raises(InvalidJob, match="_coupon"):
            arrives(annotation, value)


def test_a_pydantic_model_is_a_result_and_a_steps_value():
    def look_up() -> Customer:
        return ADA

    @worker
    def handler():
        calls.append(current_job().step("look up", look_up))
        return ADA

    job = handler.enqueue()
    drain()
    assert calls.pop() == ADA
    assert job.get_result() == {"full_name": "Ada", "since": "2030-01-02", "friends": []}


@dataclass
class Audience:
    groups: frozenset[int | None]


def test_the_order_of_a_set_does_not_count():
    """A set's order depends on its history, and for strings on the process."""

    @worker(unique=True)
    def notify(users: set[int], more: list[Audience]): ...

    forwards, backwards = [0, 8, 16], [16, 8, 0]
    assert list(set(forwards)) != list(set(backwards))
    first = notify.enqueue(set(forwards), [Audience(frozenset([None, *forwards]))])
    assert notify.enqueue(set(backwards), [Audience(frozenset([*backwards, None]))]) == first


@pytest.mark.parametrize("leaf", ["x", "x" * 100_000, 10**4000], ids=["short", "long", "number"])
def test_a_value_that_expands_is_refused_before_it_is_encoded(leaf):
    levels = 24 if leaf == "x" else 11
    value = reduce(lambda inner, _: [inner, inner], range(levels), leaf)
    tracemalloc.start()
    with pytest.raises(InvalidJob, match="1 MiB"):
        taking(Any).enqueue(value)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (20 if leaf == "x" else 1) * 2**20


def test_a_time_in_a_repeated_hour_keeps_its_instant():
    sent = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
    assert arrives(datetime, sent).isoformat() == "2030-10-27T02:30:00+01:00"


@pytest.mark.parametrize(
    ("annotation", "value", "why"),
    [
        (Any, User(), "pass primary keys"),
        (User, User(), "not saved"),
        (Any, [float("nan")], "no such number"),
        (float, float("inf"), "no such number"),
        (str, gettext_lazy("Yes"), "lazy string"),
        (Any, {"at": datetime(2030, 1, 1)}, "annotate"),
        (Any, Decimal(1), "annotate"),
        (Any, {1: 2}, "annotate"),
        (Any, {1, 2}, "annotate"),
        (Any, b"x", "annotate"),
        (Any, Line(Decimal(1)), "annotate"),
        (Decimal, "1.5", "would arrive as"),
        (int, "5", "Expected `int`, got `str`"),
        (str, "a\0", "NUL"),
        (Any, {"\0": 1}, "NUL"),
        (str, "\ud800", "lone surrogate"),
        (Any, nested(65), "nested more than 64"),
        (Any, nested(100_000), "nested more than 64"),
        (str, "x" * 2**20, "1 MiB"),
        (Any, object(), "a value of type object; pass plain data"),
        (Any, QueryDict("email=a"), "QueryDict"),
        (dict, {"form": QueryDict("email=a")}, "QueryDict"),
        (dict[str, list[str]], QueryDict("email=a"), "QueryDict"),
        (Any, defaultdict(int), "defaultdict"),
        (dict[str, int], Counter("aa"), "Counter"),
        (Any, [Point(1, 2)], "Point"),
        (Noted, Noted(date(2030, 1, 1)), "annotate"),
        (date | datetime, 5, "does not fit its annotation"),
        (Any, ADA, "annotate"),
        (Customer, {"fullName": "Ada"}, "would arrive as"),
        (Login, Login(password="hunter2"), "SecretStr that would arrive changed"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_that_would_change_is_refused_by_name(annotation, value, why):
    with pytest.raises(InvalidJob, match=f"'value' of taking.*{why}") as refusal:
        taking(annotation).enqueue(value)
    assert refusal.value.field == "args"
    assert not Job.objects.exists()


def test_arguments_may_fill_the_size_limit_but_not_pass_it():
    fits = "x" * (2**20 - len('{"value":""}'))
    assert arrives(str, fits) == fits
    with pytest.raises(InvalidJob, match="1 MiB"):
        taking(str).enqueue(fits + "x")


text = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"))
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | text
    | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner) | st.dictionaries(text, inner),
    max_leaves=10,
)


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(json_values)
def test_any_json_survives_the_database(value):
    job = taking(Any).enqueue(value)
    assert drain() == 1
    assert repr(calls.pop()) == repr(Job.objects.get(pk=job.pk).args["value"]) == repr(value)


@worker
def every_kind(a, /, b: int = 2, *rest: Decimal, c: "date" = None, **others: UUID):  # noqa: RUF013
    calls.append((a, b, rest, c, others))


def test_every_kind_of_parameter_is_bound_as_in_a_plain_call():
    for args, kwargs in [
        ((1,), {}),
        ((1,), {"b": 3, "c": None}),
        ((1, 3, Decimal(4), Decimal(5)), {"c": date(2030, 1, 1), "self": UUID(int=1)}),
    ]:
        every_kind(*args, **kwargs)
        every_kind.enqueue(*args, **kwargs)
        drain()
        assert calls.pop() == calls.pop()


@worker
def greet(to: str, template: str = "welcome"): ...


@pytest.mark.parametrize(
    ("args", "kwargs", "why"),
    [
        ((), {}, "needs the argument 'to'"),
        (("a", "b", "c"), {}, "too many"),
        (("a",), {"to": "b"}, "twice"),
        (("a",), {"Template": "b"}, "no parameter 'Template'. Did you mean 'template'"),
    ],
)
def test_a_call_that_does_not_fit_is_refused(args, kwargs, why):
    with pytest.raises(InvalidJob, match=why):
        greet.enqueue(*args, **kwargs)


def test_jobs_can_be_found_by_their_arguments():
    job = greet.enqueue("ü@example.com")
    enqueue(greet, {"to": "b@example.com", "template": "bye"})
    assert list(Job.objects.filter(args__to="ü@example.com")) == [job]
    assert list(Job.objects.filter(args={"to": "ü@example.com"})) == [job]
    assert Job.objects.filter(args__has_key="template").count() == 1
    assert Job.objects.filter(args__to__icontains="B@").count() == 1
    assert Job.objects.values_list("args__to", flat=True).get(pk=job.pk) == "ü@example.com"


@worker(unique=True)
def merged(words: set[str], known: frozenset[str] = frozenset("abcdefgh")): ...


@worker(limit=Limit(running=1, key="{words}"))
def limited(words: set[str]): ...


def enqueue_sets():
    merged.enqueue(set("stuvwxyz"), frozenset("hgfedcba"))
    limited.enqueue(set("stuvwxyz"))


def test_sets_give_the_same_keys_in_every_process(site):
    enqueue_sets()
    assert site.call(enqueue_sets).wait(30) == 0
    assert Job.objects.filter(worker=merged.name).count() == 1
    assert Job.objects.filter(worker=limited.name).values("gate").distinct().count() == 1
