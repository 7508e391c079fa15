"""A site with everything that has tripped up job queues, for `test_life_cycle.py` to run.

It has decorated workers in a `tasks/` package, ATOMIC_REQUESTS, a script prefix, a cache, Sentry,
a log handler that uses the ORM, a QueueListener and an exit hook, django-auditlog on all models,
django-cachalot, and queued mail that django-anymail sends. On PostgreSQL it also has
django-tenants, django-pghistory, and a database whose default isolation level is strict.
"""
