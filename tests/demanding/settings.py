import json
import os
from pathlib import Path

import django

from tests import sentry
from tests.demanding import observers

DATABASES = json.loads(os.environ["TEST_SETTINGS"])["DATABASES"]
DATABASES["default"]["ATOMIC_REQUESTS"] = True
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

SECRET_KEY = "django-insecure-test"
ALLOWED_HOSTS = [".example.com"]
ROOT_URLCONF = "tests.demanding.urls"
FORCE_SCRIPT_NAME = "/shop"

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django_moul",
    "anymail",
    "auditlog",
    "cachalot",
    "tests.demanding.notes",
]
MIDDLEWARE = []
MOUL = {"MIDDLEWARE": ["django_moul.contrib.locale"]}

ANYMAIL = json.loads(os.environ["TEST_SETTINGS"])["ANYMAIL"]
MOUL["MAIL_BACKEND"] = "anymail.backends.mailgun.EmailBackend"
if django.VERSION >= (6, 1):
    MAILERS = {"default": {"BACKEND": "django_moul.mail.EmailBackend"}}
else:
    EMAIL_BACKEND = "django_moul.mail.EmailBackend"

AUDITLOG_INCLUDE_ALL_MODELS = True
CACHALOT_UNCACHABLE_APPS = ["django_moul"]
# Cachalot forgets an answer only some time after the commit that outdates it. One job reads a note
# just as another has committed it.
CACHALOT_UNCACHABLE_TABLES = ["django_migrations", "notes_note"]
CACHALOT_USE_UNSUPPORTED_DATABASE = True  # It does not know the backend of django-tenants.

CACHES = {
    "default": {
        "BACKEND": "django.core.cache.backends.filebased.FileBasedCache",
        "LOCATION": Path(os.environ["TEST_EVENTS"]).with_name("cache"),
    }
}

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {
        "database": {"()": observers.DatabaseHandler},
        "queue": {"()": observers.start_queue_listener},
    },
    "root": {"handlers": ["database", "queue"], "level": "WARNING"},
}

HAS_TENANTS = DATABASES["default"]["ENGINE"].endswith("postgresql")
if HAS_TENANTS:
    DATABASES["default"]["ENGINE"] = "django_tenants.postgresql_backend"
    DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
    TENANT_MODEL = "customers.Customer"
    TENANT_DOMAIN_MODEL = "customers.Domain"
    # Notes are shared too, so that a job in the wrong schema finds a table and a wrong answer.
    TENANT_APPS = ["tests.demanding.notes"]
    INSTALLED_APPS += ["pghistory", "pgtrigger"]
    PGTRIGGER_MIGRATIONS = False  # It and django-tenants would each replace `migrate`.
    INSTALLED_APPS = SHARED_APPS = ["django_tenants", "tests.demanding.customers", *INSTALLED_APPS]
    MIDDLEWARE = ["django_tenants.middleware.main.TenantMainMiddleware"]
    MIDDLEWARE.append("pghistory.middleware.HistoryMiddleware")
    MOUL["MIDDLEWARE"].append("tests.demanding.customers.middleware.in_tenant")
    CACHES["default"]["KEY_FUNCTION"] = "django_tenants.cache.make_key"

sentry.start()
observers.add_exit_hook()
