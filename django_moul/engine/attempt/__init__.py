"""One run of one job. `executor.py` tells it from start to end."""
