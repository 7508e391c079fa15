from django.contrib.admin import AdminSite
from django.urls import path

from django_moul.admin import register
from testproject import urls
from tests.admin.jobs import bury
from tests.admin.pages import DEAD_LETTERS, JOBS, OVERVIEW, url_of

operations = AdminSite(name="operations")
register(operations)
urlpatterns = [*urls.urlpatterns, path("ops/", operations.urls)]


def test_the_pages_link_within_the_site_that_they_are_registered_on(admin_client, settings):
    settings.ROOT_URLCONF = __name__
    for url in OVERVIEW, JOBS, DEAD_LETTERS, url_of(*bury("boom")):
        page = admin_client.get(url.replace("/admin/", "/ops/")).text
        assert '"/ops/django_moul/job/"' in page and '"/admin/' not in page
