"""Text to look for: how the database narrows the jobs that may hold it, and how they are tested."""

import re
import unicodedata
from typing import Any

from django.db.models import F, Func, Q, TextField
from django.db.models.lookups import Contains, EndsWith, Regex

from django_moul import serialization
from django_moul.core.failures import GAP
from django_moul.masking import MASK

MAX_PIECES = 8  # Of a phrase. Each is another pass over the text of every likely job.

# Where a page leaves something out.
GAPS = re.compile(f"{GAP}|{re.escape(MASK)}")
# What is stored just as it is shown. An error's class and its message have no colon between them,
# and arguments may be stored without their names.
_PIECE_OF_AN_ERROR = re.compile(r"[^\s:]+")
_PIECE_OF_DATA = re.compile(r"""[^\s"\\=:,\[\]{}]++(?!=|":)""")
_NOT_INSIDE_A_WORD = r"(?!(?<=\w)\w)"
_ASCII_RUN = re.compile(r"[\0-\x7f]*")
# This is the one capital that becomes two characters, which no database takes for it.
_LOWERED_DOTTED_I = "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}".lower()


def folded(text: str) -> str:
    """In lower case, with its accents composed and single spaces between its words."""
    return " ".join(unicodedata.normalize("NFC", text).lower().split())


class Phrase:
    """Text that was copied from a page or a log. A gap in it stands for anything."""

    def __init__(self, text: str, *, is_whole_words: bool) -> None:
        parts = [part for part in GAPS.split(folded(text)) if part.strip()]
        edge = _NOT_INSIDE_A_WORD if is_whole_words else ""
        # A page indents JSON, and so has spaces where the stored text has none.
        self._patterns = [
            re.compile(edge + " ?".join(map(re.escape, part.split())) + edge) for part in parts
        ]
        # The stored text of an error, or of data, holds each of these if it holds the phrase.
        self.pieces_of_an_error = _telling(_PIECE_OF_AN_ERROR.findall(" ".join(parts)))
        self.pieces_of_data = _telling(_PIECE_OF_DATA.findall(" ".join(parts)))

    def is_in(self, text: str) -> bool:
        text = folded(text)
        start = 0
        for pattern in self._patterns:
            match = pattern.search(text, start)
            if not match:
                return False
            start = match.end()
        return True


def _telling(pieces: list[str]) -> list[str]:
    """Like errors differ in their numbers, so the pieces with most digits rule out most jobs."""
    ranked = sorted(
        set(pieces), key=lambda piece: (sum(map(str.isdigit, piece)), len(piece), piece)
    )
    return ranked[::-1][:MAX_PIECES]


def as_json(text: str) -> str:
    """Text as it is written inside a JSON string."""
    return serialization.dumps(text)[1:-1]


def json_holds(column: F | Func, text: str, is_long: bool = False) -> Q:
    """As `holds`, for a column of JSON. The text may have been copied with its escapes."""
    return Q(*(holds(column, each, is_long) for each in {text, as_json(text)}), _connector=Q.OR)


def holds(column: F | Func, text: str, is_long: bool = False) -> Q:
    """Whether a column may hold folded text, in any letter case."""
    if _LOWERED_DOTTED_I in text:
        return Q(*(holds(column, part, is_long) for part in text.split(_LOWERED_DOTTED_I)))
    spellings = [_spellings(letter) for letter in text]
    if all(
        letter.isascii() or len(each) == 1 for letter, each in zip(text, spellings, strict=True)
    ):
        contains = _LongTextContains if is_long else Contains
        return Q(contains(_AsciiLower(column), text))
    # The databases agree on the case of ASCII letters only. A pattern is portable but slow, so a
    # quick test goes before it.
    pattern = "".join(f"({'|'.join(map(re.escape, each))})" for each in spellings)
    return holds(column, max(_ASCII_RUN.findall(text), key=len), is_long) & Q(
        Regex(column, pattern)
    )


def ends_with(column: F, text: str) -> Q:
    return Q(EndsWith(_AsciiLower(column), text))


def _spellings(letter: str) -> list[str]:
    cases = {letter, letter.upper()}
    return sorted(cases | {unicodedata.normalize("NFD", each) for each in cases})


class _AsciiLower(Func):
    """Text for LIKE to search without regard to the case of ASCII letters."""

    function = "LOWER"
    output_field = TextField()

    def as_sqlite(self, compiler: Any, connection: Any, **context: Any) -> Any:
        return self.as_sql(compiler, connection, template="%(expressions)s")  # LIKE ignores it.

    def as_postgresql(self, compiler: Any, connection: Any) -> Any:
        # Another collation would take several times as long.
        return self.as_sql(compiler, connection, template='LOWER(%(expressions)s COLLATE "C")')


class _LongTextContains(Contains):
    def as_sqlite(self, compiler: Any, connection: Any) -> Any:
        # LIKE is the quicker on short text, but takes twice as long on a traceback.
        column, params = self.process_lhs(compiler, connection)
        return f"INSTR(LOWER({column}), %s) > 0", [*params, self.rhs]
