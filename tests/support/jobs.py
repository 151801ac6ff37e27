"""Jobs that a test runs again and again on one checkpoint."""

import duckdb

import ubik_duck

from . import append, at, in_any_order, oracle

# Queries over a TableJob's rows: one for each way in which a result can change
ROWS = "SELECT k, v FROM e"
SUMS = "SELECT k, sum(v) AS s FROM e GROUP BY k"
UNPAID = "SELECT k, sum(v) AS due FROM e GROUP BY k HAVING due > 0"
TOP_TWO = f"{SUMS} ORDER BY s DESC, k LIMIT 2"
LAST = "SELECT k, v FROM e QUALIFY row_number() OVER (PARTITION BY k ORDER BY ts DESC) = 1"
UNKEYED = "SELECT nullif(sum(v), 1) AS s FROM e GROUP BY k"


class Job:
    """A query, a source and a checkpoint in one folder. A run's options overrule the job's."""

    def __init__(self, folder, sql, **options):
        folder.mkdir(exist_ok=True)
        self.folder, self.sql = folder, sql
        self.source, self.checkpoint = folder / "e.ndjson", folder / "job.duckdb"
        self.options = {"checkpoint": self.checkpoint} | options

    def stream(self, **options):
        return ubik_duck.stream(self.sql, self.source, **self.options | options)


class OutTable:
    """The table `out` in a DuckDB file."""

    def __init__(self, path):
        self.path, self.to = path, f"duckdb://{path}/out"

    def run(self, sql):
        with duckdb.connect(self.path) as con:
            return con.execute(sql).fetchall()

    def rows(self):
        return self.run("FROM out")

    def ids(self):
        return [number for (number,) in self.rows()]

    def empty(self):
        self.run("TRUNCATE out")

    def current(self):
        return sorted(self.rows())


class TableJob(Job):
    """A job that fills a DuckDB, PostgreSQL or Delta table. It takes rows as pairs of k and v, 20 seconds apart."""

    def __init__(self, folder, sql, table=None, **options):
        self.table, self.count = table or OutTable(folder / "out.duckdb"), 0
        super().__init__(folder, sql, **{"to": self.table.to} | options)

    def stream(self, *pairs, **options):
        append(self.source, [at(20 * i, k=k, v=v) for i, (k, v) in enumerate(pairs, self.count)])
        self.count += len(pairs)
        return super().stream(**options)

    def run(self, *pairs, **options):
        self.stream(*pairs, **options).run()
        return self.rows()

    def follow(self, *pairs):
        with self.stream(*pairs, follow=True) as stream:
            follow_until(stream, self.count)
        return self.rows()

    def execute(self, sql):
        return self.table.run(sql)

    def rows(self):
        return in_any_order(self.table.rows())

    def answer(self):
        """Return DuckDB's result over the source."""
        sql = self.sql.replace("TUMBLE(ts, INTERVAL 1 MINUTE)", "time_bucket(INTERVAL 1 MINUTE, ts)")
        return in_any_order(oracle().execute(f"WITH e AS (FROM '{self.source}') FROM ({sql})").fetchall())

    def is_right(self):
        """Return whether the table is the answer. It may hold a sum as a Decimal, so rows are sorted as text."""
        return sorted(self.rows(), key=spelled) == sorted(self.answer(), key=spelled)

    def gives_the_answer(self, *pairs, **options):
        self.stream(*pairs, **options).run()
        return self.is_right()

    def check(self, *pairs, **options):
        assert self.gives_the_answer(*pairs, **options)


def follow_until(stream, rows_in):
    """Run a followed stream until it has read so many rows and has nothing more to give."""
    steps = stream._live()
    while next(steps) or stream.stats.rows_in < rows_in:
        pass


def spelled(row):
    return list(map(str, row))
