from django.contrib import admin
from django.urls import include, path

from testproject.shop import views

urlpatterns = [
    path("", views.index, name="index"),
    path("orders/", views.order, name="order"),
    path("subscribe/", views.subscribe, name="subscribe"),
    path("admin/", admin.site.urls),
    path("api/moul/", include("django_moul.urls")),
]
