"""The examples in each release's manual still run."""

import pytest

from tests.released.conftest import RELEASES, unpack
from tests.test_docs import examples, run_examples

IN_BOTH = """admin cli deployment django-tasks from-celery guarantees life-cycle monitoring rest
    runtime schedules-and-limits settings testing workers workflows"""
PAGES = {
    "0.1.0": ["README", *IN_BOTH.split()],
    "0.2.0": ["README", *IN_BOTH.split(), "batches", "integrations", "mail", "tutorial"],
}

pytestmark = pytest.mark.on("sqlite")


@pytest.fixture(scope="module")
def manuals(tmp_path_factory):
    """Each release's pages that have examples, by name."""
    found = {}
    for release in RELEASES:
        folder = unpack(release, tmp_path_factory.mktemp(release), "README.md", "docs")
        found[release] = {page.stem: page for page in folder.rglob("*.md") if examples(page)}
    return found


@pytest.mark.parametrize("release", RELEASES)
def test_no_page_is_left_out(manuals, release):
    assert sorted(manuals[release]) == sorted(PAGES[release])


@pytest.mark.parametrize(
    ("release", "page"), [(release, page) for release in PAGES for page in PAGES[release]]
)
def test_the_examples_still_run(manuals, release, page, db, monkeypatch):
    run_examples(manuals[release][page], db, monkeypatch)
