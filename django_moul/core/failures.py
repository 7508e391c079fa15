"""Errors as they are stored: bounded, safe in any database, and each with its cause.

A cause is what like failures have in common: an error's text without its particulars. Ids,
numbers, addresses and paths are particulars, and become "…". Status codes and names are not, since
a 503 and a 402, or a missing 'address' and a missing 'sha', call for different things.
"""

import os
import re
import sysconfig
import traceback
from functools import lru_cache
from itertools import dropwhile
from pathlib import Path
from typing import Self

import asgiref
from msgspec import Struct

from django_moul.masking import Masker

# In characters.
MAX_LINE = 255
MAX_MESSAGE = 2_000
MAX_TRACEBACK = 10_000
MAX_CAUSE_CHARACTERS = 190
MAX_PLACE_CHARACTERS = 120
GAP = "…"

_NAMES_A_MEMBER = ("KeyError", "AttributeError", "NameError", "MultiValueDictKeyError")

# Each alternative takes its text ahead of those below it.
_PARTS = re.compile(
    r"""(?P<kept>
        (?i:\b(?:errno|code|status|http(?:/[\d.]+)?|smtp|sqlstate)|(?<=[a-z_])code)
            [\s:=_'"(]+ \d{1,5}(?![\w-])
      | (?i:\b(?:returned|responded|replied|answered|said|says|got|gave|received|with|error|failed
            |response|upstream))[\s:=(\[]+ [345]\d\d(?![\w.]\w|\w|\ (?:rows|items|bytes|results|ms))
      | (?:^|(?<=[(\[]))[345]\d\d(?=[,:\]-]|\ \D|$)  # At the start, or as smtplib's (550, b'…').
      | ^\(\d{4}(?=,\ ['"])  # MySQL's (1062, "…").
      | \b[345]\d\d(?=\ (?:Client|Server|Bad|Not|Too|Service|Internal|Gateway|Payment
            |Forbidden|Unauth))
      | (?<![\w.])[45]\.\d\.\d{1,2}(?=\ )  # SMTP's enhanced status, 5.1.1.
      | (?i:\b(?:utf-?(?:8|16|32)|sha-?(?:1|256|512)|md5|base64|ipv[46]|oauth2|s3|urllib3)\b)
    )
    | (?P<particular>
        <[\w.]+\ object\ at\ 0x[0-9a-fA-F]+>
      | [\w.+%-]{1,64}@[\w-]+(?:\.[\w-]+)* (?P<smtp_code>:\ [45]\d\d(?=[ -]))?
      | \b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b
    )
    | (?P<site>\b[a-z+]{2,20}://)(?:[^\s/]*@)?(?P<host>[\w.-]+)[^\s'"),]*
    | (?P<path>(?<![\w/])/[\w.~%-][^\s'"),]*)
    | (?P<token>[A-Za-z\d]+(?:[-_.:/+]+[A-Za-z\d]+)*)""",
    re.VERBOSE,
)
# These messages end with the value that was refused.
_REFUSED_VALUE = re.compile(
    r"""((?:invalid (?:input|literal)|could not convert).*?: )['"].*['"]$"""
)
_PIECE = re.compile(r"[A-Za-z\d]+")
_NUMBERED_WORD = re.compile(r"([A-Z]?[a-z]{3,})\d+")
_QUOTED_NAME = re.compile(r"('[A-Za-z_]{3,}\d')")
_HUMP = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_UNPRONOUNCEABLE = re.compile(r"[^aeiouy]{6}|q[^ul]|^[a-f]{8,}$|[jvwxz][jqvxz]", re.IGNORECASE)
_GAPS = re.compile(rf"{GAP}(?:[,: ]*{GAP})*:?")

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_WAY_TO_THE_HANDLER = (
    str(Path(__file__).parent.parent) + os.sep,
    str(Path(asgiref.__file__).parent) + os.sep,
    *(
        os.path.join(_STANDARD_LIBRARY, name)
        for name in ("asyncio", "concurrent", "contextlib.py", "threading.py")
    ),
)


class Failure(Struct):
    exception: str
    message: str
    traceback: str = ""
    raised_in: str | None = None
    cause: str = ""  # It is worked out at once, since locks are held when a failure is recorded.

    def __post_init__(self) -> None:
        self.cause = self.cause or cause_of(self.name, self.message)

    @classmethod
    def of(
        cls, error: BaseException, trace: str | None = None, masker: Masker | None = None
    ) -> Self:
        """`trace` stands in for the traceback of an error that the handler did not raise.

        `masker` knows the secrets of the job whose attempt failed.
        """
        masker = masker or Masker()
        raised_in = None
        if trace is None:
            raised_in = _place_of(error)
            trace = _traceback_of(error) if error.__traceback__ else ""
        kind = f"{type(error).__module__}.{type(error).__qualname__}"
        return cls(
            truncate_and_escape(kind, MAX_LINE),
            storable(_message_of(error), MAX_MESSAGE, masker),
            storable(trace, MAX_TRACEBACK, masker),
            raised_in,
        )

    @property
    def name(self) -> str:
        """The exception's class, without its module."""
        return self.exception.rpartition(".")[2]

    @property
    def line(self) -> str:
        first_line = self.message.partition("\n")[0]
        return f"{self.name}: {first_line}".removesuffix(": ")[:MAX_LINE].rstrip()


def storable(text: str, limit: int, masker: Masker) -> str:
    """A handler's text, without its job's secrets and cut to a length."""
    return truncate_and_escape(masker.for_storage(text, limit), limit)


def truncate_and_escape(text: str, limit: int) -> str:
    """Cut the middle out of long text, and spell out what a database would refuse."""
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]} … [{len(text) - limit} characters cut] … {text[-half:]}"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def _message_of(error: BaseException) -> str:
    try:
        return str(error)
    except BaseException:
        return "<the exception's str() failed>"


def _traceback_of(error: BaseException) -> str:
    try:
        summary = traceback.TracebackException.from_exception(
            error, lookup_lines=False, compact=True
        )
        _trim(summary)
        return "".join(summary.format())
    except BaseException:  # The exception's own methods may raise anything.
        return "".join(traceback.format_tb(error.__traceback__))


def _trim(summary: traceback.TracebackException) -> None:
    summary.stack = from_the_handler(summary.stack)
    for linked in (summary.__cause__, summary.__context__, *(summary.exceptions or ())):
        if linked:
            _trim(linked)


def from_the_handler(stack: traceback.StackSummary) -> traceback.StackSummary:
    """Without the frames by which a node reaches a handler, which are the same for every job."""
    rest = list(dropwhile(lambda frame: frame.filename.startswith(_WAY_TO_THE_HANDLER), stack))
    return traceback.StackSummary.from_list(rest) if rest else stack


@lru_cache(maxsize=256)
def cause_of(name: str, message: str) -> str:
    """One line that like failures share, from an exception's class name and its message.

    It is masked, since it is shown where its job is not at hand.
    """
    text = _REFUSED_VALUE.sub(rf"\1{GAP}", _first_line(Masker().text(message)))
    if name in _NAMES_A_MEMBER:
        # Here 'address1' is a name in the code, and a bare 404 is a key and no status.
        parts = _QUOTED_NAME.split(GAP if text.isdigit() else text)
        text = "".join(part if index % 2 else _generalise(part) for index, part in enumerate(parts))
    else:
        text = _generalise(text)
    line = f"{name}: {text}" if text else name
    if len(line) > MAX_CAUSE_CHARACTERS:
        # A library that wraps one error in another puts the one that matters last.
        half = (MAX_CAUSE_CHARACTERS - len(f" {GAP} ")) // 2
        line = f"{line[:half]} {GAP} {line[-half:]}"
    return line


def _place_of(error: BaseException) -> str | None:
    """The innermost function and line of the project's own code, or failing that of a library."""
    in_project = in_library = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = str(frame.f_globals.get("__name__"))
        file = frame.f_code.co_filename
        if module.partition(".")[0] in ("django_moul", "asgiref"):
            continue
        here = f"{module}.{frame.f_code.co_name}:{line}"
        if "site-packages" in file or "dist-packages" in file:
            in_library = here
        elif not file.startswith((_STANDARD_LIBRARY, "<frozen ")):
            in_project = here
    found = in_project or in_library
    return found and found[-MAX_PLACE_CHARACTERS:]


def _first_line(message: str) -> str:
    line = message.strip().partition("\n")[0]
    # After one of these, it is the rest, such as indented JSON, that says what failed.
    if line.rstrip().endswith(("{", "[", ":")):
        line = message
    return " ".join(line.split())


def _generalise(text: str) -> str:
    return _GAPS.sub(GAP, _PARTS.sub(_generalise_part, text))


def _generalise_part(part: re.Match[str]) -> str:
    if part["kept"]:
        return part[0]
    if part["site"]:
        return f"{part['site']}{_generalise_token(part['host'])}/{GAP}"
    if part["token"]:
        return _generalise_token(part[0])
    return GAP + (part["smtp_code"] or "")


def _generalise_token(token: str) -> str:
    """Keep a token up to its first particular: cus_N4xQ7r becomes cus_…, and web12 web…."""
    for piece in _PIECE.finditer(token):
        prefix = token[: piece.start()]
        if not piece[0].isalpha() or _looks_random(piece[0], prefix):
            word = _NUMBERED_WORD.fullmatch(piece[0])
            is_word = word and not prefix and _is_word(word[1])
            return prefix + (word[1] if word and is_word else "") + GAP
    return token


def _is_word(letters: str) -> bool:
    is_hexadecimal = not letters.strip("abcdef")
    return not is_hexadecimal and not _UNPRONOUNCEABLE.search(letters)


def _looks_random(letters: str, prefix: str) -> bool:
    """Whether letters are an id that happens to have no digit."""
    if len(letters) < 8:
        return False
    if letters.islower() or letters.isupper():
        return not _is_word(letters)
    if prefix.endswith("_") and prefix.islower():  # As Stripe and others make them.
        return True
    # The parts of a name in camel case are words, and those of random letters are shorter.
    return len(letters) / len(_HUMP.findall(letters)) < 3.5
