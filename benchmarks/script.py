"""Ten results of one stream in one script, and the planning of a long one."""

import statistics
import tempfile
from pathlib import Path

import ubik_duck

from . import data
from .measure import clocked

TEN = [
    "SELECT merchant, sum(amount) AS v FROM orders GROUP BY 1",
    "SELECT region, count(*) AS v FROM orders GROUP BY 1",
    "SELECT region, avg(latency_ms) AS v FROM orders GROUP BY 1",
    "SELECT merchant, max(latency_ms) AS v FROM orders GROUP BY 1",
    "SELECT merchant, region, min(amount) AS v FROM orders GROUP BY 1, 2",
    "SELECT hour(ts) AS h, sum(amount) AS v FROM orders GROUP BY 1",
    "SELECT user_id % 1000 AS cohort, stddev(amount) AS v FROM orders GROUP BY 1",
    "SELECT count(*) AS v FROM orders WHERE amount > 400",
    "SELECT floor(amount / 10) AS band, count(*) AS v FROM orders GROUP BY 1",
    "SELECT date_trunc('minute', ts) AS minute, avg(amount) AS v FROM orders GROUP BY 1",
]


def script(args):
    source, con = data.orders(args.rows), data.connect()
    con.read_json(str(source), columns=data.COLUMNS).create_view("orders")
    expected = [con.sql(sql).fetchall() for sql in TEN]

    def tables(queries):
        with tempfile.TemporaryDirectory(dir=data.CACHE) as folder:
            text = "; ".join(f"CREATE TABLE t{number} AS {sql}" for number, sql in enumerate(queries))
            checkpoint = Path(folder, "job.duckdb")
            seconds = clocked(lambda: ubik_duck.stream(text, source, checkpoint=checkpoint).run())
            for number, rows in enumerate(expected[: len(queries)]):
                assert _same(reader.sql(f"FROM ubik_view('{checkpoint}', 't{number}')").fetchall(), rows)
        return seconds

    def alone():
        with tempfile.TemporaryDirectory(dir=data.CACHE) as folder:
            return clocked(lambda: ubik_duck.stream(TEN[0], source, checkpoint=Path(folder, "job.duckdb")).arrow())

    reader = ubik_duck.connect()
    turns = [
        (alone(), tables(TEN), clocked(lambda: [con.sql(sql).fetchall() for sql in TEN])) for _ in range(args.repeats)
    ]
    one, ten, duck = map(statistics.median, zip(*turns, strict=True))
    print(
        f"one aggregate {one:.1f} s; ten in a script {ten:.1f} s ({ten / one:.1f}x); DuckDB's ten queries {duck:.1f} s"
    )
    views = [
        f"CREATE VIEW v{n + 1} AS SELECT merchant, amount + {n} AS amount FROM v{n} WHERE amount > {n}"
        for n in range(100)
    ]
    chain = "; ".join([*views, "CREATE TABLE t AS SELECT merchant, sum(amount) FROM v100 GROUP BY 1", "FROM t"])
    views = [f"CREATE VIEW v{n} AS SELECT merchant, sum(amount + {n}) FROM orders GROUP BY 1" for n in range(100)]
    wide = "; ".join([*views, *(f"CREATE TABLE t{n} AS FROM v{n}" for n in range(100)), "FROM t0"])
    for name, text in (("in a chain", chain), ("side by side, each with a table", wide)):
        print(f"100 views {name} plan in {clocked(lambda text=text: ubik_duck.validate(text, source)):.1f} s")


def _same(got, expected):
    pairs = zip(sorted(got), sorted(expected), strict=True)
    return all(one[:-1] == other[:-1] and abs(one[-1] - other[-1]) <= 1e-9 * abs(other[-1]) for one, other in pairs)
