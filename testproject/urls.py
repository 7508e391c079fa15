from django.conf import settings
from django.conf.urls.static import static
from django.contrib import admin
from django.urls import include, path

from testproject.shop import views

urlpatterns = [
    path("", views.index, name="index"),
    path("orders/", views.order, name="order"),
    path("subscribe/", views.subscribe, name="subscribe"),
    path("export/", views.export, name="export"),
    path("admin/", admin.site.urls),
    path("api/moul/", include("django_moul.urls")),
    *static(settings.MEDIA_URL, document_root=settings.MEDIA_ROOT),
]
