from django.urls import include, path

from testproject import urls

urlpatterns = [path("grappelli/", include("grappelli.urls")), *urls.urlpatterns]
