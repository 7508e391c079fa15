"""The shop, and a page that shows a stream with the manual's own template."""

import re

from django.http import HttpResponse
from django.template import Context, Template
from django.urls import path

from django_moul.models import Job
from testproject import urls
from tests.test_docs import ROOT


def show(request, ids):
    manual = (ROOT / "docs/guides/progress.md").read_text()
    template = Template(re.findall(r"```django\n(.*?)```", manual, re.DOTALL)[1])
    jobs = Job.objects.filter(pk__in=ids.split(","))
    return HttpResponse("".join(template.render(Context({"job": job})) for job in jobs))


urlpatterns = [*urls.urlpatterns, path("show/<ids>", show)]
