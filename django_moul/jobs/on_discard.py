"""The option `on_discard`: a job for another worker, whenever one of this worker's is given up on.

The discard stores a recheck in its own transaction, and a node turns that into the new job. So
unlike a signal it outlasts a crash, and unlike `after` it costs nothing while jobs succeed.
"""

from django_moul import masking, serialization, signals
from django_moul.core.callbacks import announce
from django_moul.core.due import Subjects
from django_moul.core.rules import Workers
from django_moul.core.transitions import ON_DISCARD_META_KEY
from django_moul.db import Database
from django_moul.jobs.insert import Chunk, Prepared, Template


def recheck(db: Database, subjects: Subjects, workers: Workers) -> None:
    sql = "SELECT id, queue, priority, meta FROM @by_id(moul_job) WHERE id @in_list"
    jobs = [job for row in db.rows(sql, list(subjects["discarded"])) if (job := _job_about(*row))]
    if jobs:
        chunk = Chunk(db, jobs, {})
        chunk.store()
        announce(db, signals.job_enqueued, chunk.ids)


def _job_about(job_id: str, queue: str, priority: int, stored_meta: str) -> Prepared | None:
    """It has the discarded job's meta, and so its tenant. This node need not know its worker."""
    meta = serialization.loads(stored_meta)
    worker = meta.pop(ON_DISCARD_META_KEY, None)
    if not isinstance(worker, str):  # The discard only saw the key somewhere in the meta's text.
        return None
    meta.pop(masking.PATHS_META_KEY, None)
    template = Template(
        worker=worker, queue=queue, priority=priority, meta=serialization.dumps(meta)
    )
    return Prepared(template, serialization.dumps({"job_id": job_id}))
