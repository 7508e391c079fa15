"""Declaring workers, enqueueing their jobs, and what a handler sees of its own."""
