from django.contrib import admin

# Our workers clear the shop's schedules, which must therefore have been declared.
import testproject.shop.workers  # noqa: F401
from django_moul.admin import background_action
from tests.app.models import Item, Note, Ticket
from tests.app.workers import visit, visit_ticket

admin.site.register(Note)
admin.site.register(Item, actions=[background_action(visit.using(queue="visits", tags=["admin"]))])
admin.site.register(
    Ticket, actions=[background_action(visit_ticket, description="Punch"), background_action(visit)]
)
