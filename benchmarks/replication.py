"""A PostgreSQL table as a source: its snapshot, its changes, how soon one is in the sink, and the state under churn."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time

import psycopg

import ubik_duck
from scripts.postgres_server import Postgres

from . import data
from .measure import clocked

TABLE = "CREATE TABLE orders (id bigint PRIMARY KEY, customer text, amount numeric(9, 2), ts timestamp)"
ROWS = "INSERT INTO orders SELECT n, 'customer ' || n % 9973, n % 1000 / 8.0, now() FROM generate_series({}, {}) n"
TOTALS = "SELECT customer, sum(amount) AS amount, max(ts) AS ts FROM orders GROUP BY customer"
CHANGE_ROWS = 100  # in each transaction


def replication(args):
    rows = args.rows // 10
    with Postgres(wal_level="logical") as server:
        rounds = [_rates(server, rows) for _ in range(args.repeats)]
        for name in rounds[0]:
            print(f"{name}: {statistics.median(each[name] for each in rounds):,.0f} rows a second", flush=True)
        _latency(server, rows // 10)
        _churn(server)


def _fresh(server, rows):
    while server.run("TABLE pg_replication_slots"):  # the last reader of one may still be ending
        server.run("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE NOT active")
    server.run(f"DROP TABLE IF EXISTS orders; {TABLE}; {ROWS.format(1, rows)}")
    return tempfile.TemporaryDirectory(dir=data.CACHE)


def _rates(server, rows):
    with _fresh(server, rows) as folder:

        def run():
            job = ubik_duck.stream(
                TOTALS, server.url("orders"), checkpoint=f"{folder}/job.duckdb", emit="changes", to=sink
            )
            return clocked(job.run)

        sink = server.url(table := f"totals_{time.time_ns()}")
        rates = {"snapshot": rows / run(), "a bare COPY": rows / clocked(lambda: _copy(server))}
        server.run("DROP PUBLICATION IF EXISTS bare; CREATE PUBLICATION bare FOR TABLE orders")
        server.run("SELECT pg_create_logical_replication_slot('bare', 'pgoutput')")
        with server.connect() as con:
            for first in range(0, rows // 2, CHANGE_ROWS):
                con.execute(f"UPDATE orders SET amount = amount + 1 WHERE id > {first} AND id <= {first + CHANGE_ROWS}")
        rates |= {"changes": rows / 2 / run(), "a bare loop": rows / 2 / clocked(lambda: _receive(server, rows // 2))}
        assert sorted(server.run(f"TABLE {table}")) == sorted(server.run(TOTALS))
        return rates


def _copy(server):
    with server.connect() as con, con.cursor().copy("COPY orders TO STDOUT") as copy:
        for _ in copy:
            pass


def _receive(server, updates):
    with contextlib.closing(psycopg.connect(server.url(), replication="database", autocommit=True)) as con:
        con.pgconn.exec_(b"START_REPLICATION SLOT bare LOGICAL 0/0 (proto_version '1', publication_names 'bare')")
        while updates:
            updates -= con.pgconn.get_copy_data(0)[1][25:26] == b"U"


def _followed(server, folder, table):
    flags = ["--from", server.url("orders"), "--to", server.url(table), "--checkpoint", f"{folder}/job.duckdb"]
    return subprocess.Popen([sys.executable, "-m", "ubik_duck", TOTALS, "--follow", *flags])


def _latency(server, rows):
    with _fresh(server, rows) as folder, _followed(server, folder, "live") as job, server.connect() as con:
        while not con.execute("SELECT to_regclass('live')").fetchone()[0]:
            time.sleep(0.1)
        con.execute("CREATE INDEX ON live (customer); CREATE INDEX ON orders (customer)")
        delays = []
        for number in range(1, 301):
            con.execute(f"UPDATE orders SET amount = amount + 1 WHERE id = {number}")
            began, total = time.perf_counter(), f"SELECT sum(amount) FROM {{}} WHERE customer = 'customer {number}'"
            while not con.execute(f"SELECT ({total.format('live')}) = ({total.format('orders')})").fetchone()[0]:
                time.sleep(0.002)
            delays.append(1000 * (time.perf_counter() - began))
            time.sleep(0.03)
        job.terminate()
    median, p99 = statistics.median(delays), statistics.quantiles(delays, n=100)[98]
    print(
        f"From a commit to the sink, over {rows:,} rows: {median:.0f} ms at the median, {p99:.0f} at the 99th percentile"
    )


def _churn(server, rows=100_000):
    with _fresh(server, rows) as folder:
        options = {"checkpoint": f"{folder}/job.duckdb", "emit": "changes", "to": server.url("churned")}
        for turn in range(1, 21):
            server.run(f"DELETE FROM orders; {ROWS.format(turn * rows + 1, (turn + 1) * rows)}")
            stats = ubik_duck.stream(TOTALS, server.url("orders"), **options).run()
            if turn in (2, 5, 10, 20):
                print(
                    f"All keys replaced {turn} times: {stats.state_rows:,} rows, {stats.state_bytes / 1e6:.0f} MB of state"
                )
