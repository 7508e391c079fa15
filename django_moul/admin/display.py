"""Values as the pages show them."""

import json
import re
import time
from datetime import datetime

from django.utils import timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString

MASK = "********"
LONGEST = 20_000

_SECRET = re.compile(
    r"secret|token|passw|passphrase|passcode|credential|signature|authori[sz]ation|cookie|session"
    r"|(api|access|private)key|(?<![a-z])(keys?|auth|pass|pwd|pin|otp|jwt|dsn|card|cvv|cvc|ssn)(?![a-z])"
)
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)[^\s/]+@")
_UNITS = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))


def is_secret(key: str) -> bool:
    return bool(_SECRET.search(f"{key} {_WORD_START.sub('_', key)}".lower()))


def masked(value: object) -> object:
    if isinstance(value, dict):
        return {key: MASK if is_secret(key) else masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item) for item in value]
    return _URL_PASSWORD.sub(rf"\1{MASK}@", value) if isinstance(value, str) else value


def pretty(value: object, indent: int | None = 2) -> str:
    """JSON for a person to read: without secrets, and not endless."""
    text = json.dumps(masked(value), indent=indent, ensure_ascii=False)
    cut = len(text) - LONGEST
    return f"{text[:LONGEST]} … [{cut:,} characters cut]" if cut > 0 else text


def duration(seconds: float) -> str:
    for size, unit in _UNITS:
        if seconds >= (2 * size if size > 1 else 1):
            return f"{seconds / size:.{int(seconds < 10 * size)}f}".removesuffix(".0") + f" {unit}"
    return f"{seconds * 1000:.0f} ms"


def local(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, timezone.get_current_timezone())


def exact(moment: datetime) -> str:
    return f"{local(moment.timestamp()):%Y-%m-%d %H:%M:%S %Z}"


def relative(moment: datetime) -> SafeString:
    """How long ago or how soon, with the exact time as a tooltip."""
    ahead = moment.timestamp() - time.time()
    span = duration(max(1, round(abs(ahead))))
    text = f"in {span}" if ahead > 0 else f"{span} ago"
    return format_html('<time title="{}">{}</time>', exact(moment), text)


def describe(filters: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in filters.items())
