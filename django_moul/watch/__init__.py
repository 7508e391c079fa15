"""Showing a job to the person who asked for it: its state, its progress and its stream."""
