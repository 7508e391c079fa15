from django.core.management.base import BaseCommand

from django_moul import conf
from django_moul.engine.plan import Plan
from django_moul.engine.supervisor import supervise


class Command(BaseCommand):
    def add_arguments(self, parser):
        parser.add_argument("--queues", default="")
        parser.add_argument("--concurrency", type=int)
        parser.add_argument("--processes", type=int, default=1)
        parser.add_argument("--max-jobs", type=int)
        parser.add_argument("--max-memory", type=int)
        parser.add_argument("--burst", action="store_true")

    def handle(self, **o):
        parts = (q.partition(":") for q in o["queues"].split(",") if q)
        supervise(
            Plan(
                queues={name: int(cap) if cap else None for name, _, cap in parts},
                concurrency=o["concurrency"] or conf.settings().concurrency,
                **{k: o[k] for k in ("processes", "max_jobs", "max_memory", "burst")},
            )
        )
