"""The search language, which the admin, REST and the command line share.

A search takes two steps. The database narrows the jobs to those whose stored text might match, and
then each of those is tested here as a user would see it, with its secrets masked. So no search can
be used to guess a masked value.
"""

import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from django.db.models import F, Func, Lookup, Q, TextField
from django.db.models.lookups import Contains, Regex

from django_moul import masking, serialization, validation
from django_moul.db import chunks
from django_moul.exceptions import InvalidJob
from django_moul.fields import AsWritten
from django_moul.models import Job, JobQuerySet, State
from django_moul.operate import masked

MAX_CHARACTERS = 2000  # Room for sixty pasted ids.
MAX_TERMS = 10  # Ids aside. Each one is another pass over every job's arguments.
JOBS_TESTED_AT_ONCE = 200  # Each may bring a megabyte of arguments.

_TERM = re.compile(
    r"""(?: (?P<column>tag|state|queue|worker) \s*:\s* | (?P<path>[\w.-]+) \s*=(?!=|\s*$)\s* )?
    (?: "(?P<quoted>[^"]*)" | '(?P<single>[^']*)'(?![^\s,]) | (?P<plain>[^\s"]+) | (?P<open>") )""",
    re.VERBOSE | re.IGNORECASE,
)
_UNFINISHED_TERM = re.compile(r"=.*|[\w.-]+=|(tag|state|queue|worker):", re.IGNORECASE)
_COLON_FOR_EQUALS = re.compile(r"(?P<path>[A-Za-z_][\w-]*(?:\.[\w-]+)*):(?P<value>[^/:].*)")
_GENERATED_ID = re.compile(r"job_[0-9A-Z]{26}")
_PASTED_ADDRESS = re.compile(r"<?(?:mailto:)?([^<>@]+@[^<>@]+)>?")
_WHOLE_NUMBER = re.compile(r"-?[0-9]+")
# This is the one capital that becomes two characters, which no database takes for it.
_LOWERED_DOTTED_I = "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}".lower()
_STRAIGHT_QUOTES = str.maketrans(
    "\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}", '""'
)


@dataclass
class Search:
    """What a search asks for. A job must satisfy every term. Text to look for is in lower case."""

    words: list[str] = field(default_factory=list)
    values: list[tuple[list[str], str]] = field(default_factory=list)  # An argument's path, and it.
    tags: list[str] = field(default_factory=list)
    columns: list[tuple[str, str]] = field(default_factory=list)
    ids: set[str] = field(default_factory=set)  # A job with one of these satisfies all the words.

    @property
    def is_by_id(self) -> bool:
        """Whether only the jobs in `ids` can match."""
        return bool(self.ids) and not self.words

    def narrow(self, jobs: JobQuerySet) -> JobQuerySet:
        """The jobs that might match, as far as the database can tell."""
        jobs = jobs.filter(*self.columns)
        for tag in self.tags:
            jobs = jobs.filter(_holds(AsWritten("tags"), serialization.dumps(tag)))
        for _, value in self.values:
            jobs = jobs.filter(_holds(AsWritten("args"), _as_json(value)))
            if _WHOLE_NUMBER.fullmatch(value):
                # A short number is part of many longer ones, each of which would have to be tested.
                jobs = jobs.filter(Regex(AsWritten("args"), f"[^0-9A-Za-z]{value}[^0-9A-Za-z]"))
        has_words = Q()
        for word in self.words:
            has_words &= _holds(AsWritten("args"), _as_json(word)) | _holds(F("error"), word)
        return jobs.filter(has_words | Q(pk__in=self.ids) if self.ids else has_words)

    def keep_matches(self, ids: list[str]) -> list[str]:
        """Which of these jobs, found by `narrow`, really match. Their order is kept."""
        if not (self.words or self.values or self.tags):
            return ids
        written = map(AsWritten, ("tags", "args", "meta", "result"))
        rows = Job.objects.filter(pk__in=ids).values_list("id", "worker", "error", *written)
        steps = masked.step_values(ids)
        matches = {row[0] for row in rows if self._matches(steps[row[0]], *row)}
        return [job_id for job_id in ids if job_id in matches]

    def _matches(
        self,
        steps: dict[str, Any],
        job_id: str,
        worker: str,
        error: str | None,
        tags: str,
        args: str,
        meta: str,
        result: str | None,
    ) -> bool:
        if not set(self.tags) <= {tag.lower() for tag in serialization.loads(tags)}:
            return False
        words = [] if job_id in self.ids else self.words
        if not (words or self.values):
            return True
        loads = serialization.loads
        masker = masking.Masker(worker, loads(args), loads(meta), loads(result or "null"), steps)
        shown = masker.named_args
        if not all(value in _values_at(shown, path) for path, value in self.values):
            return False
        text = "\0".join([*_texts(shown), masker.error_line(error or "")]).lower()
        return all(word in text for word in words)


def parse(text: str) -> Search:
    """Raises InvalidJob, saying why, for a search that cannot be carried out."""
    if len(text) > MAX_CHARACTERS:
        raise _refusal(f"may have {MAX_CHARACTERS:,} characters, and this one has {len(text):,}")
    if re.search(r"[\0\ud800-\udfff]", text):
        raise _refusal("cannot hold NUL or a lone surrogate, since no job does")
    search = Search()
    words = []
    for term in _TERM.finditer(_straightened(text)):
        value = _value_of(term)
        if term["column"]:
            _add_column(search, term["column"].lower(), value)
        elif term["path"]:
            search.values.append((_path(term["path"]), value.lower()))
        elif value.strip(", "):
            words.append(value)
    _add_words(search, words)
    count = len(search.words) + len(search.values) + len(search.tags) + len(search.columns)
    if count > MAX_TERMS:
        raise _refusal(
            f"may have {MAX_TERMS} terms, and this one has {count}. Put a phrase in quotes"
        )
    return search


def probably_meant(text: str, workers: Collection[str]) -> str | None:
    """Another search to offer when this one, which `parse` accepts, has found nothing."""

    def corrected(term: re.Match[str]) -> str:
        value = _value_of(term)
        if term["column"] and term["column"].lower() == "worker":
            name = _full_name(value, workers)
            return term[0] if name == value else f"worker:{name}"
        slip = _COLON_FOR_EQUALS.fullmatch(value) if term["plain"] == term[0] else None
        if slip and not any(map(masking.is_secret, slip["path"].split("."))):
            return f"{slip['path']}={slip['value']}"
        return term[0]

    text = _straightened(text)
    meant = _TERM.sub(corrected, text)
    return None if meant == text else meant


def matching_ids(jobs: JobQuerySet, search: Search) -> Iterator[str]:
    """Every match among these jobs, in no order, however long that takes."""
    candidates = list(search.narrow(jobs).order_by().values_list("id", flat=True))
    for chunk in chunks(candidates, JOBS_TESTED_AT_ONCE):
        yield from search.keep_matches(chunk)


def matching(jobs: JobQuerySet, text: str) -> JobQuerySet:
    """See `JobQuerySet.search`."""
    search = parse(text)
    if search != Search():
        jobs = jobs.filter(_IsAmong(F("id"), list(matching_ids(jobs, search))))
    return jobs.order_by("-sequence", "-id")


def _refusal(why: str) -> InvalidJob:
    return InvalidJob(f"A search {why}.", "q")


def _straightened(text: str) -> str:
    return text.replace("\ufeff", " ").translate(_STRAIGHT_QUOTES)


def _full_name(given: str, workers: Collection[str]) -> str:
    """The worker whose name, without its module, is most like this one. Otherwise it is kept."""
    if given in workers:
        return given
    by_last_part = {name.rpartition(".")[2].lower(): name for name in workers}
    nearest = get_close_matches(given.rpartition(".")[2].lower(), by_last_part, n=1)
    return by_last_part[nearest[0]] if nearest else given


def _value_of(term: re.Match[str]) -> str:
    if term["open"]:
        raise _refusal('must close each " that it opens')
    if term["plain"] == term[0] and _UNFINISHED_TERM.fullmatch(term[0]):
        raise _refusal(
            f"needs a name and a value, as in order=17 or tag:import, not {term[0]!r:.60}"
        )
    if not term["plain"]:
        return term["quoted"] or term["single"] or ""
    # Text that is pasted from a list or from a mail program brings some of its punctuation.
    value = term["plain"].rstrip(",;")
    address = _PASTED_ADDRESS.fullmatch(value)
    return address[1] if address else value


def _path(dotted: str) -> list[str]:
    path = dotted.split(".")
    if "" in path:
        raise _refusal(f"needs a name on each side of a dot, unlike {dotted!r:.60}")
    if any(map(masking.is_secret, path)):
        raise _refusal(f"cannot look at {dotted!r:.60}, whose value is masked")
    return [name.lower() for name in path]


def _add_column(search: Search, column: str, value: str) -> None:
    if column == "tag":
        search.tags.append(unicodedata.normalize("NFC", value).lower())
    elif column != "state":
        search.columns.append((column, value))
    elif value.lower() in State.values:
        search.columns.append((column, value.lower()))
    else:
        hint = validation.hint(value, State.values)
        raise InvalidJob(f"No job has the state {value!r:.60}.{hint}", "q")


def _add_words(search: Search, words: list[str]) -> None:
    """A generated id or a list of ids asks for those jobs alone, which takes no scan of the table.

    One custom id, or any number, may be a job's id by chance and be meant as another's argument.
    So it is sought as both.
    """
    pieces = ",".join(words).replace(",", " ").split()
    spellings = [{piece, "job_" + piece.upper().removeprefix("JOB_")} for piece in pieces]
    named = Job.objects.filter(pk__in=set().union(*spellings))
    search.ids = set(named.values_list("id", flat=True))
    pasted = {"job_" + piece[4:].upper() for piece in pieces if piece.lower().startswith("job_")}
    pasted = set(filter(_GENERATED_ID.fullmatch, pasted | search.ids))
    are_all_ids = all(ids & search.ids for ids in spellings) and not any(map(str.isdigit, pieces))
    if pasted or (are_all_ids and len(pieces) > 1):
        search.ids |= pasted
    else:
        search.words = [word.lower() for word in words]


def _values_at(value: Any, path: list[str]) -> Iterator[str]:
    """What a path leads to, as lower-case text. A list stands for each of its items."""
    if isinstance(value, list):
        for place, item in enumerate(value):
            yield from _values_at(item, path[1:] if path[:1] == [str(place)] else path)
    elif isinstance(value, dict):
        for key, item in value.items():
            if path and key.lower() == path[0]:
                yield from _values_at(item, path[1:])
    elif not path:
        yield _as_text(value).lower()
        if isinstance(value, float) and value.is_integer():
            yield str(int(value))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    else:
        yield _as_text(value)


def _as_text(scalar: Any) -> str:
    return scalar if isinstance(scalar, str) else serialization.dumps(scalar)


def _as_json(text: str) -> str:
    """Text as it is written inside a stored JSON string."""
    return serialization.dumps(text)[1:-1]


def _holds(column: F | Func, text: str) -> Q:
    """Whether a column may hold lower-case text, in any letter case."""
    if _LOWERED_DOTTED_I in text:
        return Q(*(_holds(column, part) for part in text.split(_LOWERED_DOTTED_I)))
    if all(letter.isascii() or letter == letter.upper() for letter in text):
        return Q(Contains(_AsciiLower(column), text))
    # The databases agree on the case of ASCII letters only. A pattern is slower, but portable.
    cases = [sorted({letter, letter.upper()}) for letter in text]
    return Q(Regex(column, "".join(f"({'|'.join(map(re.escape, each))})" for each in cases)))


class _AsciiLower(Func):
    """Text for LIKE to search without regard to the case of ASCII letters."""

    function = "LOWER"
    output_field = TextField()

    def as_sqlite(self, compiler: Any, connection: Any, **context: Any) -> Any:
        return self.as_sql(compiler, connection, template="%(expressions)s")  # LIKE ignores it.

    def as_postgresql(self, compiler: Any, connection: Any) -> Any:
        # Another collation would take several times as long.
        return self.as_sql(compiler, connection, template='LOWER(%(expressions)s COLLATE "C")')


class _IsAmong(Lookup):
    """As `__in`, but with the list as one parameter, since there is a limit to their number."""

    prepare_rhs = False

    def as_sqlite(self, compiler: Any, connection: Any) -> Any:
        column, _ = self.process_lhs(compiler, connection)
        return f"{column} IN (SELECT value FROM json_each(%s))", [serialization.dumps(self.rhs)]

    def as_postgresql(self, compiler: Any, connection: Any) -> Any:
        column, _ = self.process_lhs(compiler, connection)
        return f"{column} = ANY(%s::text[])", [self.rhs]

    def as_mysql(self, compiler: Any, connection: Any) -> Any:
        column, _ = self.process_lhs(compiler, connection)
        return f"{column} IN %s", [tuple(self.rhs or [None])]
