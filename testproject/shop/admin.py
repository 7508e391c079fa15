from django.contrib import admin

from testproject.shop.models import Order, Product

admin.site.register(
    Product, list_display=["name", "price", "stock", "grams"], search_fields=["keywords"]
)
admin.site.register(
    Order, list_display=["id", "product", "email", "status"], list_filter=["status"]
)
