"""The admin's pages: an overview, the jobs, the dead letters and the schedules."""

from django.contrib import admin

from django_moul.admin.background import background_action
from django_moul.admin.model_admins import DeadLetterAdmin, JobAdmin, OverviewAdmin, ScheduleAdmin
from django_moul.models import DeadLetter, Job, Overview, Schedule

__all__ = ["background_action", "register"]


def register(site: admin.AdminSite) -> None:
    """Add the pages to an admin site. The default site has them already."""
    site.register(Overview, OverviewAdmin)
    site.register(Job, JobAdmin)
    site.register(DeadLetter, DeadLetterAdmin)
    site.register(Schedule, ScheduleAdmin)


register(admin.site)
