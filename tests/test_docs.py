"""The manual's examples run, its recipes do what it says, and its links lead somewhere."""

import re
import sys
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from types import ModuleType
from unittest import TestCase, defaultTestLoader

import pytest
from django.contrib.auth.models import User
from django.core import mail

from django_moul import emit
from django_moul.models import Job
from django_moul.testing import drain
from tests import internals
from tests.internals import periodic, registry

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
GUIDES = ROOT / "docs/guides"
CONTRIBUTING = ROOT / "CONTRIBUTING.md"  # Its examples need changes to the package.


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


@contextmanager
def readers_project(monkeypatch):
    """One module that stands for all of a reader's files. Its workers are forgotten afterwards."""
    module = ModuleType("manual")
    for name in ["manual", "shop.workers", "shop.views"]:
        monkeypatch.setitem(sys.modules, name, module)
    declared = dict(registry.workers)
    try:
        yield module
    finally:
        periodic.schedules.clear()
        registry.workers.clear()
        registry.workers.update(declared)


def run(page, module, which=slice(None)):
    for example in examples(page)[which]:
        exec(compile(example, str(page), "exec"), vars(module))


def run_examples(page, db, monkeypatch):
    """A page's examples run in order, and the tests among them are then called."""
    with readers_project(monkeypatch) as module:
        run(page, module)
        for name, test in list(vars(module).items()):
            if name.startswith("test_"):
                test(db)
            elif isinstance(test, type) and issubclass(test, TestCase):
                for method in defaultTestLoader.getTestCaseNames(test):
                    getattr(test(method), method)()


@pytest.mark.on("sqlite")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page != CONTRIBUTING], ids=name_of
)
def test_the_examples_run(page, db, monkeypatch):
    run_examples(page, db, monkeypatch)


@pytest.mark.on("sqlite")
@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_reference_lists_what_is_exported_and_nothing_that_is_missing():
    page = (ROOT / "docs/reference/api.md").read_text()
    listed = {}
    for modules, names in re.findall(r"^\| (`django_moul.*) \| (.*) \|$", page, re.MULTILINE):
        for module in re.findall("`(.*?)`", modules):
            listed.setdefault(module, set()).update(re.findall("`(.*?)`", names))
    for module in ["django_moul", "django_moul.admin", "django_moul.testing"]:
        assert listed[module] == set(import_module(module).__all__)
    for module, names in listed.items():
        assert [name for name in names if not hasattr(import_module(module), name)] == []


@pytest.mark.on("sqlite")
class TestRecipes:
    @pytest.fixture
    def project(self, db, monkeypatch):
        with readers_project(monkeypatch) as module:
            yield module

    @pytest.fixture
    def printed(self, capsys):
        return lambda: capsys.readouterr().out.splitlines()

    def test_only_a_customer_who_does_not_order_gets_the_offer(self, project):
        run(ROOT / "README.md", project)
        project.onboard.enqueue("bob@example.com")
        drain(advance=timedelta(days=8))
        assert sorted((*message.to, message.subject) for message in mail.outbox) == [
            ("ann@example.com", "Welcome"),
            ("bob@example.com", "10% off"),
            ("bob@example.com", "Welcome"),
        ]

    def test_an_unpaid_trip_is_released_in_reverse(self, project, printed):
        run(GUIDES / "flows.md", project)
        project.book_trip.enqueue(7)
        drain()
        assert printed() == ["Booked the flight for trip 7", "Booked the hotel for trip 7"]
        drain(advance=timedelta(hours=2))
        assert printed() == ["Released the hotel for trip 7", "Released the flight for trip 7"]

    def test_a_subscription_bills_each_month_until_it_is_ended(self, project, printed):
        run(GUIDES / "flows.md", project)
        job = project.subscription.enqueue(7)
        drain(advance=timedelta(days=70))
        emit(f"unsubscribe:{job.id}")
        drain()
        assert job.get_result() == len(printed()) == 3

    def test_a_pupil_in_the_second_week_gets_only_the_last_quiz(self, project, printed):
        run(GUIDES / "changing-flows.md", project, slice(0, 1))
        job = project.course.enqueue("Ann")
        drain(advance=timedelta(days=8))
        assert printed() == ["Lesson 0 for Ann", "Lesson 1 for Ann"]

        run(GUIDES / "changing-flows.md", project, slice(1, 2))
        drain(advance=timedelta(weeks=2))
        assert printed() == ["Lesson 2 for Ann", "Quiz 2 for Ann"]

        job.retry(from_step="quiz 2")
        drain()
        assert printed() == ["Quiz 2 for Ann"]

    def test_an_export_shows_a_bar_and_leads_to_its_file(
        self, project, settings, tmp_path, admin_client
    ):
        page = GUIDES / "progress.md"
        settings.MEDIA_ROOT, settings.MEDIA_URL, settings.DEBUG = tmp_path, "/media/", True
        settings.TEMPLATES = [settings.TEMPLATES[0] | {"DIRS": [tmp_path]}]
        (tmp_path / "shop").mkdir()
        (tmp_path / "shop/export.html").write_text(examples(page, "django")[0])
        run(page, project)
        settings.ROOT_URLCONF = project.__name__

        assert "<form" in admin_client.get("/export/").text
        (url,) = re.findall('data-url="(.*?)"', admin_client.post("/export/").text)
        drain()
        answer = admin_client.get(url).json()
        assert answer["progress"] == {"done": 1, "total": 1, "message": "Exported admin"}
        assert admin_client.get(answer["result"]).getvalue() == b"admin,admin@example.com\r\n"

    def test_an_action_runs_a_job_for_each_row(self, project, rf, admin_user):
        run(GUIDES / "models.md", project)
        User.objects.update(first_name="Ann")
        page = project.UserAdmin(User, project.admin.site)
        page.message_user = lambda *message: None
        request = rf.post("/")
        request.user = admin_user
        page.actions[0](page, request, User.objects.all())
        drain()
        assert Job.objects.get(worker=project.welcome.name).result == "Welcome, Ann!"

    def test_every_row_is_changed(self, project):
        run(GUIDES / "models.md", project)
        User.objects.create(email="Ann@Example.com")
        job = project.tidy_emails.enqueue()
        drain()
        assert (job.get_result(), User.objects.get().email) == (1, "ann@example.com")

    def test_a_bad_item_does_not_spoil_its_batch(self, project):
        run(GUIDES / "batches.md", project)
        good, bad = project.index.enqueue(1), project.index.enqueue(-1)
        drain()
        bad.refresh_from_db()
        assert (good.get_result(), bad.state) == ("one of 2", "discarded")

    def test_an_album_is_published_after_its_photos(self, project):
        run(GUIDES / "workflows.md", project)
        assert drain() == 3
        assert project.album.get_result() == ["small-a.jpg", "small-b.jpg"]

    def test_a_contributor_can_add_a_rule(self, project, db, clock, monkeypatch):
        monkeypatch.setitem(internals.DECORATOR_OPTIONS, "heavy", internals.validation.flag)
        run(CONTRIBUTING, project)
        monkeypatch.setattr(internals.features, "RULES", [project.Load, *internals.features.RULES])
        project.test_a_heavy_job_waits_for_the_load_to_fall(db, clock, monkeypatch)
