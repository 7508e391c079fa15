"""The database connections and cache clients of a node's handlers.

Opening a connection costs far more than a small job, so a node keeps those that it can make as good
as new. A job must not be able to tell: it finds what it would find on a new thread.

    threads.py   Gives each job new Django wrappers, and clears up after it.
    sessions.py  Decides which of the drivers' connections can be kept, resets them and keeps them.
    waiting.py   Makes a job wait when the node or the server has no connection to spare.
    caches.py    Lends cache backends to jobs.
"""
