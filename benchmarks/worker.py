"""A peer's worker process; apart from the measures, so that their imports stay out of its RSS."""

from benchmarks.trial import load_peer

if __name__ == "__main__":
    load_peer().work()
