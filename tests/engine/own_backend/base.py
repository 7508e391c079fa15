"""A project's own backend, which sets up each new connection, and may log in with a token."""

from pathlib import Path

import dj_database_url
from django.db.utils import load_backend

SET_UP = {
    "sqlite": "CREATE TEMP VIEW mark AS SELECT 88",
    "postgresql": "SET lock_timeout = 8888",
    "mysql": "SET @mark = 88",
}
ENGINE = dj_database_url.config(default="sqlite://")["ENGINE"]


class DatabaseWrapper(load_backend(ENGINE).DatabaseWrapper):
    def get_connection_params(self):
        params = super().get_connection_params()
        if path := self.settings_dict.get("USER_FILE"):
            params["user"] = Path(path).read_text()
        return params

    def get_new_connection(self, conn_params):
        driver = super().get_new_connection(conn_params)
        driver.cursor().execute(SET_UP[self.vendor])
        driver.commit()
        return driver
