from django_moul import current_job, worker
from tests.events import happened, until


@worker(backoff=lambda attempt: 0)
def recite():
    """Says each word once the test has allowed it. A second attempt starts where the first did."""
    job = current_job()
    job.step("title", job.stream, "Counting: ")
    for word in ("one ", "two ", "three ", "<b>four</b>"):
        until(lambda word=word: happened("allowed", word=word), 100)
        job.stream(word)
