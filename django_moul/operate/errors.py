"""A job's errors as its page shows them, which is also how a search must read them."""

import re
from typing import Any

from django_moul.masking import Masker

# A frame's heading and its lines of source. Within an exception group, each line has a margin.
_FRAME = r'[ |]*File "[^"\n]*{}[^"\n]*", line .*\n(?:(?: +\|)?    +(?![ |]|File ").*\n)*+'
_OURS = _FRAME.format(r"[/\\](?:django_moul|asgiref)[/\\]")
_PYTHONS = _FRAME.format(r"[/\\](?:threading\.py|contextlib\.py|asyncio|concurrent)")
_WAY_TO_THE_HANDLER = re.compile(
    rf'(?:\A|(?<=call last\):\n))(?:{_OURS}|{_PYTHONS})*{_OURS}(?=[ |]*File ")'
)


def shown(errors: list[dict[str, Any]], masker: Masker) -> list[dict[str, Any]]:
    trimmed = [error | {"traceback": from_the_handler(error["traceback"])} for error in errors]
    return masker.errors(trimmed)


def from_the_handler(traceback: str) -> str:
    """Without the frames by which a node reaches a handler, which are the same for every job."""
    return _WAY_TO_THE_HANDLER.sub("", traceback)
