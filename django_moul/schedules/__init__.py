"""Schedules, whether declared in code or stored at run time, and their ticks."""
