from django.contrib.admin.utils import quote
from django.utils.html import strip_tags

OVERVIEW = "/admin/django_moul/overview/"
JOBS = "/admin/django_moul/job/"
DEAD_LETTERS = "/admin/django_moul/deadletter/"
REFRESH = {"X-Moul-Refresh": "1"}


def url_of(job, page="change"):
    return f"{JOBS}{quote(job.id)}/{page}/"


def words(response):
    """The page as it reads, in one line."""
    assert response.status_code == 200
    return " ".join(strip_tags(response.text.replace("<", " <")).split())


def listed(response):
    return [job.id for job in response.context["cl"].result_list]


def bulk(action, *jobs, **fields):
    """The job list's form, as its confirmation page sends it."""
    return {
        "action": action,
        "_selected_action": [job.id for job in jobs],
        "confirmed": "",
    } | fields
