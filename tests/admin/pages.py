import re
from html import unescape

from django.contrib.admin.utils import quote
from django.utils.html import strip_tags

OVERVIEW = "/admin/django_moul/overview/"
JOBS = "/admin/django_moul/job/"
DEAD_LETTERS = "/admin/django_moul/deadletter/"
SCHEDULES = "/admin/django_moul/schedule/"
REFRESH = {"X-Moul-Refresh": "1"}


def url_of(job, page="change"):
    return f"{JOBS}{quote(job.id)}/{page}/"


def words(response):
    """The page as it reads, in one line."""
    assert response.status_code == 200
    return " ".join(strip_tags(response.text.replace("<wbr>", "").replace("<", " <")).split())


def listed(response):
    return [job.id for job in response.context["found"].result_list]


def all_pages(client, parameters):
    """The job list, and each page that its link to older jobs leads to."""
    pages = [client.get(JOBS, parameters)]
    while link := re.search(r'rel="next" href="([^"]+)"', pages[-1].text):
        pages.append(client.get(JOBS + unescape(link[1])))
    return pages


def form_with(response, button):
    """The hidden fields of the form that has a button, as a browser would send them."""
    (form,) = [form for form in response.text.split("<form")[1:] if f">{button}</button>" in form]
    fields = {}
    for name, value in re.findall(r'"hidden" name="(\w+)" value="([^"]*)"', form):
        fields.setdefault(name, []).append(re.sub(r"\r\n?|\n", "\r\n", unescape(value)))
    named = re.search(rf'name="(\w+)"(?: value="(\w+)")?[^<>]*>{button}</button>', form)
    return fields | ({named[1]: named[2] or ""} if named else {})


def bulk(action, *jobs, **fields):
    """The job list's form, as its confirmation page sends it."""
    return {
        "action": action,
        "_selected_action": [job.id for job in jobs],
        "confirmed": "",
    } | fields
