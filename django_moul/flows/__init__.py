"""Jobs that take steps, sleep, and wait for events and children."""
