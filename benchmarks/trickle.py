"""What TPC-H costs to load, and then to keep up to date as ten rows at a time arrive, change or go."""

import contextlib
import json
import os
import re
import shutil
import statistics
import tempfile
import threading
import time
import warnings
from pathlib import Path

import ubik_duck

from . import data, tpc

HEADLINE = ("q1", "q3", "q5", "q9", "q10", "q18", "q21")
KEYS = {"lineitem": "l_orderkey, l_linenumber", "partsupp": "ps_partkey, ps_suppkey"}
ROUNDS = 15
_LATER = "hash(l_orderkey, l_linenumber) % 2000 = 0"  # the line items that the first load lacks
_UPDATED = "SELECT * REPLACE (l_quantity + 1 AS l_quantity, l_extendedprice + 1 AS l_extendedprice)"


def trickle(args):
    folder = tpc.folder_of("tpch", args.scale)
    queries, found = json.loads((folder / "queries.json").read_text()), {}
    print("| Query | DuckDB | First load | Over DuckDB | Ten new line items | Over DuckDB | Checkpoint |")
    print("|---" * 7 + "|")
    for name in args.queries or queries:
        with _followed(queries[name], folder) as job:
            whole, load = job.one_shot(), job.load()
            ten = job.median("lineitem", f"FROM job.lineitem WHERE {_LATER}") if "lineitem" in job.tables else None
            job.check()
        found[name] = load / whole, ten and ten / whole
        new = f"{ten * 1000:.0f} ms | {ten / whole:.3f}" if ten else " | "
        cells = f"{whole * 1000:.0f} ms | {load:.1f} s | {load / whole:.1f} | {new} | {job.megabytes:.0f} MB"
        print(f"| {name} | {cells} |", flush=True)
    if found.keys() >= set(HEADLINE):
        load, ten = map(statistics.geometric_mean, zip(*map(found.get, HEADLINE), strict=True))
        print(f"\nThe geometric means of {', '.join(HEADLINE)}: {load:.1f} to load, {ten:.3f} for ten rows.")


def revisions(args):
    """The same tables as inputs that change, at a tenth of the scale and at all of it."""
    print("| Query | Scale | First load | Ten new | Ten updated | Ten deleted |\n" + "|---" * 6 + "|")
    for name in args.queries or HEADLINE:
        for scale in (args.scale / 10, args.scale):
            folder = tpc.folder_of("tpch", scale)
            with _followed(json.loads((folder / "queries.json").read_text())[name], folder, changes=True) as job:
                load, later = job.load(), f"FROM job.lineitem WHERE {_LATER}"
                costs = [job.median("lineitem", later), job.median("lineitem", f"{_UPDATED} {later}")]
                costs.append(job.median("lineitem", later, "delete"))
                job.check()
            cells = " | ".join(f"{cost * 1000:.0f} ms" for cost in costs)
            print(f"| {name} | {scale:g} | {load:.1f} s | {cells} |", flush=True)
    for count in (100_000, 1_000_000):
        print(
            f"\nTen orders of a customer who has {count:,}: {{:.0f}} ms new, {{:.0f}} ms updated".format(
                *_of_one(count)
            )
        )


def _of_one(count):
    sql = "SELECT c_name, count(*), sum(o_total) FROM orders JOIN customer ON o_custkey = c_custkey GROUP BY c_name"
    tables = {
        "customer": "SELECT i AS c_custkey, 'name ' || i AS c_name FROM range(1000) r(i)",
        "orders": f"SELECT i AS o_orderkey, 7 AS o_custkey, (i % 997 / 4)::DECIMAL(15, 2) AS o_total FROM range({count}) r(i)",
    }
    with tempfile.TemporaryDirectory(dir=data.CACHE) as folder:
        for name, rows in tables.items():
            data.connect().sql(rows).write_parquet(f"{folder}/{name}.parquet")
        with _followed(sql, Path(folder), changes=True) as job:
            job.load()
            new = job.median("orders", "SELECT * REPLACE (-1 - o_orderkey AS o_orderkey) FROM job.orders")
            updated = job.median("orders", "SELECT * REPLACE (o_total + 1 AS o_total) FROM job.orders")
            job.check()
    return new * 1000, updated * 1000


@contextlib.contextmanager
def _followed(sql, source, *, changes=False):
    with (
        tempfile.TemporaryDirectory(dir=data.CACHE) as folder,
        warnings.catch_warnings(action="ignore"),
        contextlib.closing(Job(sql, source, Path(folder), changes)) as job,
    ):
        yield job


class Job:
    """A followed job on a thread, and DuckDB over the same rows. A cost is the processor time of all other threads."""

    def __init__(self, sql, source, folder, changes):
        self.sql, self.folder, self.changes, self.con = sql, folder, changes, data.connect()
        self.tables = [path.stem for path in source.glob("*.parquet") if re.search(rf"\b{path.stem}\b", sql)]
        self.files = self.rows = 0
        self.stream = self.thread = None
        self.con.execute("CREATE SCHEMA job")
        for name in self.tables:
            (folder / name).mkdir()
            self.con.execute(f"CREATE VIEW job.{name} AS FROM '{source / name}.parquet'")
            first = f"FROM job.{name} WHERE NOT {_LATER if name == 'lineitem' else 'false'}"
            os.rename(*self._file(name, first, "insert"))
            self.con.execute(f"CREATE VIEW {name} AS FROM '{folder / name}/*.parquet'")

    def _key(self, table):
        return KEYS.get(table) or self.con.table(f"job.{table}").columns[0]

    def _file(self, table, rows, op):
        """Write the next file of a table beside its folder. Return where it is, and where it is to go."""
        draft, self.files = self.folder / "draft", self.files + 1
        rows = f"SELECT '{op}' AS _op, * FROM ({rows})" if self.changes else rows
        self.rows += self.con.execute(f"COPY ({rows}) TO '{draft}' (FORMAT parquet)").fetchone()[0]
        return draft, self.folder / table / f"{self.files:05}.parquet"

    def one_shot(self):
        def once():
            began = time.process_time()
            self.con.sql(self.sql).fetchall()
            return time.process_time() - began

        return statistics.median(once() for _ in range(3))

    def load(self):
        began = time.process_time()
        own = {name: {"changelog": "op", "key": self._key(name)} if self.changes else {} for name in self.tables}
        streams = {name: {"source": str(self.folder / name)} | each for name, each in own.items()}
        places = {"checkpoint": self.folder / "job.duckdb", "to": f"duckdb://{self.folder}/sink.duckdb/result"}
        self.stream = ubik_duck.stream(self.sql, streams=streams, follow=True, **places)
        self.thread = threading.Thread(target=self.stream.run)
        planning = time.process_time() - began
        return planning + self._cost(self.thread.start, 0.1)

    def median(self, table, rows, op="insert"):
        """Return the median cost of ten of some rows."""
        self.con.execute(f"CREATE OR REPLACE TEMP TABLE coming AS {rows} LIMIT {10 * ROUNDS}")
        moves = (self._file(table, f"FROM coming LIMIT 10 OFFSET {10 * n}", op) for n in range(ROUNDS))
        return statistics.median(self._cost(lambda move=move: os.rename(*move), 0.004) for move in moves)

    def _cost(self, start, pause):
        began = time.process_time() - time.thread_time()
        start()
        while (stats := self.stream.stats).rows_in < self.rows or stats.undelivered:
            assert self.thread.is_alive()
            time.sleep(pause)
        return time.process_time() - time.thread_time() - began

    def check(self):
        """Stop the job, and compare its table with DuckDB's answer."""
        self.close()
        self.megabytes = os.path.getsize(self.folder / "job.duckdb") / 2**20
        for name in self.tables if self.changes else ():
            rows = f"read_parquet('{self.folder / name}/*.parquet', filename = true)"
            is_last = f"row_number() OVER (PARTITION BY {self._key(name)} ORDER BY filename DESC) = 1"
            current = f"SELECT * EXCLUDE (_op, filename) FROM {rows} QUALIFY {is_last} AND _op = 'insert'"
            self.con.execute(f"DROP VIEW {name}; CREATE TABLE {name} AS {current}")
        self.con.execute(f"ATTACH '{shutil.move(self.folder / 'sink.duckdb', self.folder / 'got.duckdb')}'")
        assert tpc.is_answer(self.con.sql("FROM got.result").fetchall(), self.con, self.sql), "the result is wrong"

    def close(self):
        if self.stream:
            self.stream.close()
            self.thread.join()
