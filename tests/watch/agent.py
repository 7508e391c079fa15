"""The manual's recipe for an agent, as a module that a worker can import."""

from tests.test_docs import ROOT, examples

for example in examples(ROOT / "docs/guides/agents.md"):
    exec(example)
