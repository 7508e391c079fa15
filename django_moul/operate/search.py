"""The search language, which the admin, REST and the command line share.

People type terms, and they paste errors, which may look like terms and not be. So a search is read
both ways: a job matches if it satisfies every term, or if it shows the whole text.

A search takes two steps. The database narrows the jobs to those whose stored text might match, and
then each of those is tested here as a user would see it, with its secrets masked. So no search can
be used to guess a masked value.
"""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from typing import Any

from django.db.models import BooleanField, ExpressionWrapper, F, Lookup, Q, Value
from django.db.models.lookups import Regex

from django_moul import masking, serialization, validation
from django_moul.db import chunks
from django_moul.exceptions import InvalidJob
from django_moul.fields import AsWritten
from django_moul.models import Job, JobQuerySet
from django_moul.operate import filters, masked, phrases
from django_moul.operate.phrases import Phrase, as_json, folded, holds, json_holds

MAX_CHARACTERS = 4000  # Enough for the longest message that is stored, or for 120 ids.
MAX_TERMS = 10  # Ids aside. Each one is another pass over every job's arguments.
JOBS_TESTED_AT_ONCE = 200  # Each may bring a megabyte of arguments.

_COLUMNS = "tag|state|queue|worker|parent"
_TERM = re.compile(
    rf"""(?: (?P<column>{_COLUMNS}) \s*:\s* | (?P<path>[\w.-]+) \s*=(?!=|\s*$)\s* )?
    (?: "(?P<quoted>[^"]*)" | '(?P<single>[^']*)'(?![^\s,]) | (?P<plain>[^\s"]+) | (?P<open>") )""",
    re.VERBOSE | re.IGNORECASE,
)
_UNFINISHED_TERM = re.compile(rf"=.*|[\w.-]+=|({_COLUMNS}):", re.IGNORECASE)
# A page shows values as JSON, and no term holds a list, a dict or an escaped quote.
_JSON_ONLY = re.compile(r'\w=[\[{]|(?<!\\)\\"')
_JSON_PUNCTUATION = ",:{}[] "
_COLON_FOR_EQUALS = re.compile(r"(?P<path>[A-Za-z_][\w-]*(?:\.[\w-]+)*):(?P<value>[^/:].*)")
_GENERATED_ID = re.compile(r"job_[0-9A-Z]{26}")
_PASTED_ADDRESS = re.compile(r"<?(?:mailto:)?([^<>@]+@[^<>@]+)>?")
_WHOLE_NUMBER = re.compile(r"-?[0-9]+")
_DECIMAL_NUMBER = re.compile(r"-?[0-9]+\.[0-9]+")
_STRAIGHT_QUOTES = str.maketrans(
    "\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}", '""'
)
_READ = ("worker", "queue", "attempted_by", "error", "cause", "raised_in")
_READ_AS_JSON = ("tags", "args", "meta", "result", "errors")


class _Shown:
    """A job as its pages show it. Masking is slow, so each part waits until it is needed."""

    def __init__(self, job: Job, steps: dict[str, Any]) -> None:
        self.job = job
        self._steps = steps
        self.tags = set(map(folded, job.tags))

    @cached_property
    def _masker(self) -> masking.Masker:
        job = self.job
        return masking.Masker(job.worker, job.args, job.meta, job.result, self._steps)

    @cached_property
    def args(self) -> Any:
        return self._masker.named_args

    @cached_property
    def _results(self) -> list[Any]:
        return [] if self.job.result is None else [self._masker.returned(self.job.result)]

    @cached_property
    def _messages(self) -> list[str]:
        errors = {(error["exception"], error["message"]) for error in self.job.errors}
        return [f"{name}: {self._masker.text(message)}" for name, message in errors]

    @cached_property
    def _text(self) -> str:
        return folded("\0".join([*_texts([self.args, *self._results]), *self._messages]))

    def has_word(self, word: str) -> bool:
        job = self.job
        is_a_name = word in (job.worker, job.queue, job.attempted_by, job.raised_in)
        is_a_name |= job.worker.lower().endswith(f".{folded(word)}") or folded(word) in self.tags
        return is_a_name or folded(word) in self._text

    def errors(self) -> Iterator[str]:
        yield self.job.cause or ""
        yield self._masker.error_line(self.job.error or "")  # It may end in the middle of a word.
        yield from self._messages
        for traceback in {error["traceback"] for error in self.job.errors}:
            yield self._masker.text(traceback)

    def data(self) -> Iterator[str]:
        """As a job's page spells it, as the list does, and as plain text."""
        yield from map(_json, [self.args, *self._results])
        yield " ".join(f"{name}={_json(value)}" for name, value in self.args.items())
        yield self._text


@dataclass
class Terms:
    """A job must satisfy every one."""

    words: list[str] = field(default_factory=list)
    values: list[tuple[list[str], str]] = field(default_factory=list)  # An argument's path, and it.
    tags: list[str] = field(default_factory=list)
    columns: list[Q] = field(default_factory=list)  # The database's verdict on these is final.
    ids: set[str] = field(default_factory=set)  # A job with one of these satisfies all the words.

    def __len__(self) -> int:
        return len(self.words) + len(self.values) + len(self.tags) + len(self.columns)

    def might_match(self) -> Q:
        args = AsWritten("args")
        tests = [*self.columns]
        tests += [holds(AsWritten("tags"), serialization.dumps(tag)) for tag in self.tags]
        for _, value in self.values:
            value = _without_last_zeros(value)
            tests += [json_holds(args, part) for part in value.split()]
            if _WHOLE_NUMBER.fullmatch(value):
                # A short number is part of many longer ones, each of which would have to be tested.
                tests.append(Q(Regex(args, f"[^0-9A-Za-z]{value}[^0-9A-Za-z]")))
        has_words = Q(*map(_might_have_word, self.words))
        return Q(*tests, has_words | Q(pk__in=self.ids) if self.ids else has_words)

    def match(self, shown: _Shown) -> bool:
        """The columns are left to the database."""
        return (
            set(self.tags) <= shown.tags
            and all(_has_value(shown.args, path, value) for path, value in self.values)
            and (shown.job.id in self.ids or all(map(shown.has_word, self.words)))
        )


@dataclass
class Search:
    terms: Terms | None  # None if the text cannot be read as terms.
    # The whole text. If it can be read as terms, they say all that it means about arguments.
    phrase: Phrase | None = None
    mistake: InvalidJob | None = None  # Why it is not terms, if it may have been meant as some.

    @property
    def ids(self) -> set[str]:
        return self.terms.ids if self.terms is not None else set()

    @property
    def is_by_id(self) -> bool:
        """Whether only the jobs in `ids` can match."""
        return self.terms is not None and bool(self.ids) and not self.terms.words

    @property
    def reads_text(self) -> bool:
        terms = self.terms
        return terms is None or bool(terms.words or terms.values or terms.tags)

    def narrow(self, jobs: JobQuerySet) -> JobQuerySet:
        """The jobs that might match, as far as the database can tell."""
        ways = [] if self.terms is None else [self.terms.might_match()]
        if self.phrase:
            ways.append(Q(*map(_in_errors, self.phrase.pieces_of_an_error)))
        if self.phrase and self.terms is None:
            ways.append(Q(*map(_in_data, self.phrase.pieces_of_data)))
        # An empty condition lets every job through, but Django would drop it from an OR.
        return jobs.filter(Q(*ways, _connector=Q.OR)) if all(ways) else jobs

    def keep_matches(self, ids: list[str]) -> list[str]:
        """Which of these jobs, found by `narrow`, really match. Their order is kept."""
        if not self.reads_text:
            return ids
        columns = self.terms.columns if self.terms is not None else []
        has_columns = ExpressionWrapper(Q(*columns), BooleanField()) if columns else Value(True)
        jobs = Job.objects.only(*_READ, *_READ_AS_JSON).annotate(has_columns=has_columns)
        steps = masked.step_values(ids)
        matches = {
            job.id
            for job in jobs.filter(pk__in=ids)
            if self._matches(_Shown(job, steps[job.id]), job.has_columns)
        }
        return [job_id for job_id in ids if job_id in matches]

    def _matches(self, shown: _Shown, has_columns: bool) -> bool:
        if self.terms is not None and has_columns and self.terms.match(shown):
            return True
        if not self.phrase:
            return False
        if self.terms is None and any(map(self.phrase.is_in, shown.data())):
            return True
        return any(map(self.phrase.is_in, shown.errors()))

    def explain_no_match(self) -> None:
        """Raises InvalidJob if a mistake in the terms may be why the whole table has no match."""
        if self.mistake:
            raise InvalidJob(f"No job holds that text as it stands. {self.mistake}", "q")


def parse(text: str) -> Search:
    """Raises InvalidJob, saying why, for a search that cannot be carried out."""
    if len(text) > MAX_CHARACTERS:
        raise _refusal(f"may have {MAX_CHARACTERS:,} characters, and this one has {len(text):,}")
    if re.search(r"[\0\ud800-\udfff]", text):
        raise _refusal("cannot hold NUL or a lone surrogate, since no job does")
    text = text.replace("\ufeff", " ").strip()
    if not text:
        return Search(Terms())
    if phrases.GAPS.search(text) or _JSON_ONLY.search(text):
        return _as_pasted(text)
    try:
        terms = _parse_terms(_straightened(text))
    except InvalidJob as mistake:
        if len(text.split()) == 1:
            raise
        return _as_pasted(text, mistake)
    search = Search(terms)
    # One word would be found in nearly every traceback, if it is a number or part of a path.
    may_be_an_error = terms.values or (terms.words and len(text.split()) > 1)
    if may_be_an_error and not search.is_by_id:
        search.phrase = Phrase(text, is_whole_words=True)
    return search


def _as_pasted(text: str, mistake: InvalidJob | None = None) -> Search:
    if not any(map(str.isalnum, text)):
        raise mistake or _nothing_to_find()
    return Search(None, Phrase(text, is_whole_words=False), mistake)


def _parse_terms(text: str) -> Terms:
    terms = Terms()
    words = []
    for term in _TERM.finditer(text):
        value = _value_of(term)
        if term["column"]:
            _add_column(terms, term["column"].lower(), value)
        elif term["path"]:
            terms.values.append((_path(term["path"]), folded(value)))
        elif value.strip(_JSON_PUNCTUATION):
            words.append(value)
    _add_words(terms, words)
    if not (len(terms) or terms.ids):
        raise _nothing_to_find()
    if len(terms) > MAX_TERMS:
        raise _refusal(f"may have {MAX_TERMS} terms, and this one has {len(terms)}")
    return terms


def probably_meant(text: str, workers: Collection[str]) -> str | None:
    """Another search to offer when this one, which `parse` accepts, has found nothing."""

    def corrected(term: re.Match[str]) -> str:
        value = _value_of(term)
        if term["column"] and term["column"].lower() == "worker":
            name = nearest_worker(value, workers)
            is_that_one = name == value or name.lower().endswith(f".{value.lower()}")
            return term[0] if is_that_one else f"worker:{name}"
        slip = _COLON_FOR_EQUALS.fullmatch(value) if term["plain"] == term[0] else None
        if slip and not any(map(masking.is_secret, slip["path"].split("."))):
            return f"{slip['path']}={slip['value']}"
        return term[0]

    if parse(text).terms is None:
        return None
    text = _straightened(text)
    meant = _TERM.sub(corrected, text)
    return None if meant == text else meant


def nearest_worker(given: str, workers: Collection[str]) -> str:
    """The worker whose name, without its module, is most like this one. Otherwise it is kept."""
    if given in workers:
        return given
    by_last_part = {name.rpartition(".")[2].lower(): name for name in workers}
    nearest = get_close_matches(given.rpartition(".")[2].lower(), by_last_part, n=1)
    return by_last_part[nearest[0]] if nearest else given


def matching_ids(jobs: JobQuerySet, search: Search) -> list[str]:
    """Every match among these jobs, in no order, however long that takes."""
    candidates = list(search.narrow(jobs).order_by().values_list("id", flat=True))
    parts = chunks(candidates, JOBS_TESTED_AT_ONCE)
    matches = [job_id for part in parts for job_id in search.keep_matches(part)]
    if not matches:
        search.explain_no_match()
    return matches


def matching(jobs: JobQuerySet, text: str) -> JobQuerySet:
    """See `JobQuerySet.search`."""
    search = parse(text)
    if search != Search(Terms()):
        jobs = jobs.filter(_IsAmong(F("id"), matching_ids(jobs, search)))
    return jobs.order_by("-sequence", "-id")


def _refusal(why: str) -> InvalidJob:
    return InvalidJob(f"A search {why}.", "q")


def _nothing_to_find() -> InvalidJob:
    return _refusal("needs something to look for besides punctuation")


def _straightened(text: str) -> str:
    return text.translate(_STRAIGHT_QUOTES)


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


def _add_column(terms: Terms, column: str, value: str) -> None:
    if column == "tag":
        terms.tags.append(folded(value))
    elif column == "queue":
        terms.columns.append(Q(queue=value))
    elif column == "worker":
        terms.columns.append(Q(worker=value) if "." in value else _has_worker(value))
    elif column == "parent":
        terms.columns.append(filters.has_parent(value))
    elif value.lower() in filters.STATES:
        terms.columns.append(filters.has_state(value.lower()))
    else:
        hint = validation.hint(value, filters.STATES)
        raise InvalidJob(f"No job has the state {value!r:.60}.{hint}", "q")


def _add_words(terms: Terms, words: list[str]) -> None:
    """A generated id or a list of ids asks for those jobs alone, which takes no scan of the table.

    One custom id, or any number, may be a job's id by chance and be meant as another's argument.
    So it is sought as both. An id among more words than a search may have is part of an error.
    """
    pieces = ",".join(words).replace(",", " ").split()
    spellings = [{piece, "job_" + piece.upper().removeprefix("JOB_")} for piece in pieces]
    named = Job.objects.filter(pk__in=set().union(*spellings))
    terms.ids = set(named.values_list("id", flat=True))
    pasted = {"job_" + piece[4:].upper() for piece in pieces if piece.lower().startswith("job_")}
    pasted = set(filter(_GENERATED_ID.fullmatch, pasted | terms.ids))
    others = sum(not ids & (terms.ids | pasted) for ids in spellings)
    are_all_ids = not others and not any(map(str.isdigit, pieces))
    if (pasted and others <= MAX_TERMS) or (are_all_ids and len(pieces) > 1):
        terms.ids |= pasted
    else:
        terms.words = words


def _might_have_word(word: str) -> Q:
    # An error's class and its message are stored apart, without the colon between them.
    parts = [part.removesuffix(":") for part in folded(word).split()]
    in_text = Q(*(_in_data(part) | _in_errors(part) for part in parts))
    is_a_name = Q(queue=word) | Q(attempted_by=word) | Q(raised_in=word) | _has_worker(word)
    return in_text | is_a_name | holds(AsWritten("tags"), serialization.dumps(folded(word)))


def _has_worker(name: str) -> Q:
    return Q(worker=name) | phrases.ends_with(F("worker"), f".{folded(name)}")


def _in_data(text: str) -> Q:
    return json_holds(AsWritten("args"), text) | json_holds(AsWritten("result"), text)


def _in_errors(text: str) -> Q:
    return Q(error__isnull=False) & (
        holds(F("cause"), text) | json_holds(AsWritten("errors"), text, is_long=True)
    )


def _has_value(args: Any, path: list[str], sought: str) -> bool:
    """A number is the same however many zeros follow its point. Text, such as "1.10", is not."""
    for value in _values_at(args, path):
        if isinstance(value, str):
            if sought in (folded(value), folded(as_json(value))):
                return True
        elif _without_last_zeros(serialization.dumps(value)) == _without_last_zeros(sought):
            return True
    return False


def _without_last_zeros(text: str) -> str:
    return text.rstrip("0").removesuffix(".") if _DECIMAL_NUMBER.fullmatch(text) else text


def _values_at(value: Any, path: list[str]) -> Iterator[Any]:
    """What a path leads to. A list stands for each of its items."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _values_at(item, path[1:] if path[:1] == [str(index)] else path)
    elif isinstance(value, dict):
        for key, item in value.items():
            if path and key.lower() == path[0]:
                yield from _values_at(item, path[1:])
    elif not path:
        yield value


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield from {value, as_json(value)}
    else:
        yield serialization.dumps(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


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
