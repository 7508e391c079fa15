from typing import TYPE_CHECKING, Any

from django.contrib import admin, messages
from django.contrib.admin.utils import quote
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.html import format_html

from django_moul import emit
from testproject.shop.models import Order, Product

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Order]
else:
    ModelAdmin = admin.ModelAdmin

admin.site.register(
    Product, list_display=["name", "price", "stock", "grams"], search_fields=["keywords"]
)


@admin.register(Order)
class OrderAdmin(ModelAdmin):
    """Only its flow changes an order. A person's part is to approve or refuse it."""

    list_display = ("__str__", "product", "email", "status", "flow")
    list_filter = ("status",)
    fields = readonly_fields = ("product", "cents", "email", "card", "status", "flow")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Order | None = None) -> bool:
        return False

    def flow(self, order: Order) -> str:
        url = reverse("admin:django_moul_job_change", args=[quote(order.job_id)])
        return format_html('<a href="{}">Follow its flow</a>', url)

    def save_model(self, request: HttpRequest, obj: Order, form: Any, change: bool) -> None:
        decision = "approved" if "approve" in request.POST else "refused"
        by = {"by": request.user.get_username()}
        # The order's row holds the decision, so the first one stands however many people click.
        # The event commits with it, and only wakes the flow.
        if obj.move("paid", to=decision):
            emit(f"{decision}:{obj.pk}", by)
            messages.success(request, f"{obj} is {decision}. Its flow takes it from here.")
        else:
            messages.warning(request, f"{obj} is not waiting for a decision.")

    def response_change(self, request: HttpRequest, obj: Order) -> HttpResponse:
        return redirect(request.path)
