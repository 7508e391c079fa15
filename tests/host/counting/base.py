"""A backend that leaves connecting to Django's, as those for metrics do, and notes what it sees."""

from django.db.backends.sqlite3 import base


class DatabaseWrapper(base.DatabaseWrapper):
    def get_new_connection(self, conn_params):
        self.noted = sorted(conn_params)
        return super().get_new_connection(conn_params)
