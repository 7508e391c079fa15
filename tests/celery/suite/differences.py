"""The cases that pass with a Celery worker on Redis and not with ours, each with the reason."""

_SUBSCRIPTIONS = "It looks for a subscription in Redis itself, and our results are not there."

DIFFERENCES = {
    f"test_tasks.py::test_task_redis_result_backend::{name}": _SUBSCRIPTIONS
    for name in (
        "test_asyncresult_forget_cancels_subscription",
        "test_asyncresult_get_cancels_subscription",
    )
} | {
    "test_canvas.py::test_chord::test_chord_on_error": (
        "It ends by reading the chord's parts from Redis itself. All that it checks before holds."
    )
}
