"""Every change to a job, and all SQL. Each is written once; `databases` holds what differs."""
