"""The manual's recipe, on pydantic-ai's test model."""

import signal

import pytest

from django_moul.testing import drain
from tests.events import reaches
from tests.watch.support import Reader

pytestmark = pytest.mark.on("sqlite")


@pytest.fixture
def recipe():
    from tests.watch import agent

    return agent


@pytest.mark.slow
def test_an_agent_waits_for_approval_through_a_restart(site, client, recipe):
    settings = {"MOUL": {"IMPORTS": [recipe.__name__]}}
    first = site.ready_worker(**settings)
    job = reaches(recipe.support.enqueue("Where is my tea?"), "waiting")
    reader = Reader(client, job)
    (request,) = reader.read()
    assert request["tool"] == "refund"
    first.signal_all(signal.SIGKILL)

    second = site.ready_worker(**settings)
    recipe.decide(job.id, request["approve"], True)
    answer = job.get_result(60)

    assert "lost in the post" in answer and "refunded" in answer
    assert (first.output.count("Looking up"), first.output.count("Refunding")) == (1, 0)
    assert (second.output.count("Looking up"), second.output.count("Refunding")) == (0, 1)
    asked, *tokens = reader.read()
    assert (asked, "".join(tokens), reader.resets) == (request, answer, 0)
    assert len(tokens) > 1
    kinds = [step.name.split()[0] for step in job.steps.order_by("position")]
    assert kinds == ["request", "call", "approval", "call", "request"]


@pytest.mark.slow
def test_a_refused_call_is_not_made_and_a_tools_retry_is_replayed(db, client, recipe, capsys):
    from pydantic_ai import ModelRetry

    calls = []

    @recipe.tools.tool_plain
    def weigh() -> int:
        calls.append("weigh")
        if len(calls) == 1:
            raise ModelRetry("The scales are busy.")
        return 250

    try:
        job = recipe.support.enqueue("Where is my tea?")
        drain()
        (request,) = Reader(client, job).read()
        recipe.decide(job.id, request["approve"], False)
        drain()
    finally:
        del recipe.tools.tools["weigh"]

    answer = job.get_result(0)
    assert "denied" in answer and "250" in answer
    assert len(calls) == 2
    assert "Refunding" not in capsys.readouterr().out
