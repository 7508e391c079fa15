"""The option `on_discard`: a job for another worker, whenever one of this worker's is given up on.

The discard stores a recheck in its own transaction, and a node turns that into the new job. So
unlike a signal it outlasts a crash, and unlike `after` it costs nothing while jobs succeed.
"""

from django_moul import masking, serialization
from django_moul.core.due import Subjects
from django_moul.core.rules import Workers
from django_moul.core.transitions import ON_DISCARD_META_KEY
from django_moul.db import Database
from django_moul.jobs.enqueue import enqueue_within
from django_moul.jobs.insert import Prepared, Template


def recheck(db: Database, subjects: Subjects, workers: Workers) -> None:
    sql = "SELECT id, queue, priority, meta FROM @by_id(moul_job) WHERE id @in_list"
    enqueue_within(db, [_job_about(*row) for row in db.rows(sql, list(subjects["discarded"]))])


def _job_about(job_id: str, queue: str, priority: int, stored_meta: str) -> Prepared:
    """It has the discarded job's meta, and so its tenant. This node need not know its worker."""
    meta = serialization.loads(stored_meta)
    worker = meta.pop(ON_DISCARD_META_KEY)
    meta.pop(masking.PATHS_META_KEY, None)
    template = Template(
        worker=worker, queue=queue, priority=priority, meta=serialization.dumps(meta)
    )
    return Prepared(template, serialization.dumps({"job_id": job_id}))
