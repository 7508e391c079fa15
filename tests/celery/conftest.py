import pytest

from django_moul.celery import install
from tests.internals import registry

collect_ignore = ["suite"]


@pytest.fixture(autouse=True)
def celery_site(settings, monkeypatch):
    settings.MOUL = settings.MOUL | {"CELERY_APP": "tests.celery.project.app"}
    monkeypatch.setattr(registry, "finders", [])
    install()
