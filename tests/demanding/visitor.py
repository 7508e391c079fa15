"""The site's web process: it sets the site up, visits it, and reports what the database holds."""

from contextlib import nullcontext

import httpx
import sentry_sdk
from auditlog.models import LogEntry as AuditEntry
from django.conf import settings
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application

from django_moul.models import Job
from tests.demanding.notes.models import LogEntry
from tests.events import happened, record, until

LANGUAGES = {"acme": "de", "globex": "fr"}


def main():
    set_up()
    record("set up")
    until(lambda: len(happened("ticked")) > 1)  # A cache of queries could stop the second.
    transport = httpx.WSGITransport(get_wsgi_application(), raise_app_exceptions=False)
    client = httpx.Client(transport=transport, trust_env=False)

    def post(customer, page, **form):
        return client.post(f"http://{customer}.example.com/{page}/", data=form)

    jobs = {}
    for customer, language in LANGUAGES.items():
        regretted = post(customer, "notes", text="regretted", language=language, regret="yes")
        assert regretted.status_code == 500
        jobs[customer] = post(customer, "notes", text=customer, language=language).json()
        post(customer, "index").raise_for_status()
    for customer in LANGUAGES:
        jobs[customer] |= post(customer, "review").json()
    until(lambda: not work().exclude(state="completed").exists())

    jobs["acme"] |= post("acme", "linger").json()
    until(lambda: happened("stopped"), 60)
    sentry_sdk.flush()
    rows = {job.id: [job.state, job.attempt, job.result] for job in work()}
    audited = set(AuditEntry.objects.values_list("content_type__app_label", flat=True))
    logs = {name: log_of(name) for name in LANGUAGES}
    record("report", jobs=jobs, rows=rows, logs=logs, audited=sorted(audited))


def set_up():
    call_command("check", fail_level="WARNING")
    call_command("migrate", verbosity=0)
    if settings.HAS_TENANTS:
        from tests.demanding.customers.models import Customer, Domain

        for name in LANGUAGES:
            customer = Customer(schema_name=name)
            customer.save(verbosity=0)
            Domain.objects.create(tenant=customer, domain=f"{name}.example.com")


def work():
    return Job.objects.exclude(worker__endswith=".tick")


def log_of(customer):
    schema = nullcontext()
    if settings.HAS_TENANTS:
        from django_tenants.utils import schema_context

        schema = schema_context(customer)
    with schema:
        return list(LogEntry.objects.order_by("pk").values_list("job_id", "message"))
