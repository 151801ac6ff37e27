"""A table on a real PostgreSQL server."""

import uuid


class PostgresTable:
    """The table `out`, in a schema of its own."""

    def __init__(self, server):
        self.server, self.schema = server, f"s{uuid.uuid4().hex[:12]}"
        self.to = server.url(f"{self.schema}.out")
        server.run(f"CREATE SCHEMA {self.schema}")

    def connect(self):
        con = self.server.connect()
        con.execute(f"SET search_path = {self.schema}; SET TimeZone = 'GMT'")
        return con

    def run(self, sql):
        with self.connect() as con:
            cursor = con.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def rows(self):
        return self.run("TABLE out")

    def ids(self):
        return [number for (number,) in self.current()]

    def empty(self):
        self.run("TRUNCATE out")

    def current(self):
        return sorted(self.rows())
