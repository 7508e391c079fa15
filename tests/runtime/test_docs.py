import re
from pathlib import Path

import pytest

from django_moul import runtime as rt

PAGE = (Path(__file__).parents[2] / "docs/reference/runtime.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```\s+```text\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize(("code", "output"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_example_prints_what_the_page_says(loop, capsys, code, output):
    rt.set_external_event_loop(loop)
    try:
        exec(code, {})
    finally:
        rt.set_external_event_loop(None)
    assert capsys.readouterr().out == output


def test_every_example_shows_its_output():
    assert len(EXAMPLES) == PAGE.count("```python") > 0


def test_every_public_name_is_documented():
    assert [name for name in rt.__all__ if not re.search(rf"[`.]{name}\b", PAGE)] == []
