"""A backend for SQLCipher, made as sites make theirs: Django's, with another driver and a key."""

from django.db.backends.sqlite3 import base
from django.db.backends.sqlite3._functions import register
from sqlcipher3 import dbapi2

KEY = f"PRAGMA key = \"x'{'ab' * 32}'\""  # A passphrase would take long to turn into a key.


class Connection(dbapi2.Connection):
    def getlimit(self, category):
        return 999  # Django asks how many parameters a query may have, and this driver cannot say.


class Cursor(dbapi2.Cursor):
    def execute(self, query, params=None):
        return super().execute(query) if params is None else super().execute(_qmark(query), params)

    def executemany(self, query, param_list):
        return super().executemany(_qmark(query), param_list)


def _qmark(query):
    return base.FORMAT_QMARK_REGEX.sub("?", query).replace("%%", "%")


class DatabaseWrapper(base.DatabaseWrapper):
    Database = dbapi2

    def get_new_connection(self, conn_params):
        connection = dbapi2.connect(**{"factory": Connection} | conn_params)
        connection.execute(KEY)
        register(connection)
        return connection

    def create_cursor(self, name=None):
        return self.connection.cursor(factory=Cursor)
