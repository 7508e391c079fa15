"""Who may start, and when. Each rule takes part in a claim through `core/rules.py`."""
