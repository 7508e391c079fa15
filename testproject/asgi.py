import os

from django.contrib.staticfiles.handlers import ASGIStaticFilesHandler
from django.core.asgi import get_asgi_application

from django_moul import with_worker

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "testproject.settings")

# As under `runserver`, the demo serves its own static files.
application = with_worker(ASGIStaticFilesHandler(get_asgi_application()))
