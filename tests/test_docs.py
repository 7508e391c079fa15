import re
import sys
from pathlib import Path
from types import ModuleType
from unittest import TestCase, defaultTestLoader

import pytest

from tests.internals import periodic, registry

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.stem)
def test_the_examples_run(page, db, monkeypatch):
    run_examples(page, db, monkeypatch)


def run_examples(page, db, monkeypatch):
    """A page's examples run in order, and the tests among them are then called."""
    module = ModuleType(f"docs_{page.stem.replace('-', '_')}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(sys.modules, "shop.workers", module)  # The tutorial's tests import it.
    declared = dict(registry.workers)
    try:
        for example in examples(page):
            exec(compile(example, str(page), "exec"), vars(module))
        for name, test in list(vars(module).items()):
            if name.startswith("test_"):
                test(db)
            elif isinstance(test, type) and issubclass(test, TestCase):
                for method in defaultTestLoader.getTestCaseNames(test):
                    getattr(test(method), method)()
    finally:
        periodic.schedules.clear()
        registry.workers.clear()
        registry.workers.update(declared)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
