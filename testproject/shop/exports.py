"""An export that its user watches, can cancel, and then downloads."""

import csv
import io
import time
from uuid import uuid4

from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST

from django_moul import current_job, worker
from testproject.shop import partners
from testproject.shop.models import Product


@worker
def export_prices() -> str | None:
    job, text = current_job(), io.StringIO()
    products = Product.objects.order_by("name")
    for done, product in enumerate(products):
        if job.cancelled:
            return None
        job.progress(done, len(products), f"Exporting {product}")
        time.sleep(partners.LATENCY)  # The shop is small, and there would be nothing to watch.
        csv.writer(text).writerow([product.name, product.price, product.stock])
    file = ContentFile(text.getvalue().encode())
    return default_storage.url(default_storage.save(f"{uuid4()}/prices.csv", file))


@require_POST
def export(request: HttpRequest) -> HttpResponse:
    return render(request, "shop/export.html", {"job": export_prices.enqueue()})
