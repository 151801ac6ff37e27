"""Debezium itself, between PostgreSQL and a broker. `python -m scripts.debezium fetch` gets it."""

import json
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import in_any_order, run_rows, wait_until
from support.jobs import OutTable

import ubik_duck
from scripts import debezium, postgres_server

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(
        not (debezium.is_fetched() and postgres_server.can_run()), reason="needs Debezium and PostgreSQL"
    ),
]
HERE = Path(__file__).parent
TABLES = """
    CREATE TABLE customers (id int PRIMARY KEY, region text NOT NULL);
    CREATE TABLE orders (id int PRIMARY KEY, customer int NOT NULL, amount numeric(8, 2) NOT NULL, day date);
    CREATE TABLE keyless (k text, v int);
    ALTER TABLE keyless REPLICA IDENTITY FULL;
    INSERT INTO customers SELECT i, 'r' || i % 3 FROM generate_series(0, 9) i;
    INSERT INTO orders SELECT i, i % 10, i * 1.01, DATE '2026-01-01' + i FROM generate_series(0, 29) i;
    INSERT INTO keyless VALUES ('a', 1)"""
THINGS = """SELECT id, price, free::float8, day, clock, fine_clock, moment::text, fine_moment::text, zoned::text,
    zoned_clock::text, span::text, code::text, doc::text, data, prices, ratio, is_on, note FROM things ORDER BY id"""
TOTALS = """SELECT region, count(*) AS n, sum(amount) AS total, max(day) AS latest
    FROM orders JOIN customers ON customer = customers.id GROUP BY region"""
FOLLOW = "import json, sys, ubik_duck; ubik_duck.stream(sys.argv[1], follow=True, **json.loads(sys.argv[2])).run()"


class Capture:
    """A database with one connector, whose topics are in one format."""

    def __init__(self, postgres, cluster, name, options):
        self.run, self._cluster, self._name = postgres.run, cluster, name
        self.options = {"changelog": "debezium", **options}

    def url(self, table):
        return self._cluster.url(f"{self._name}.public.{table}")

    def catch_up(self):
        """Wait until all changes so far are in their topics."""
        self.run("CREATE TABLE IF NOT EXISTS marks (id serial PRIMARY KEY)")
        ((mark,),), topic = self.run("INSERT INTO marks DEFAULT VALUES RETURNING id"), f"{self._name}.public.marks"
        wait_until(lambda: self._cluster.exists(topic) and len(self._cluster.committed(topic, bytes)) >= mark)


@pytest.fixture(scope="module", params=["json", "avro"])
def capture(request, cluster):
    settings, options = {"skipped.operations": "none"}, {}
    if request.param == "avro":
        registry = request.getfixturevalue("apicurio")
        settings, options = settings | debezium.as_avro(registry), {"format": "avro", "schema_registry": registry.url}
    with postgres_server.Postgres(wal_level="logical", timezone="UTC") as postgres:
        postgres.run((HERE / "table.sql").read_text() + TABLES)
        with debezium.Connect(cluster.broker, postgres, **{request.param: settings}):
            wait_until(lambda: postgres.run("SELECT 1 FROM pg_stat_replication WHERE state = 'streaming'"))
            yield Capture(postgres, cluster, request.param, options)


def test_values_are_postgresqls_own(capture):
    moves_long_values = "ALTER TABLE things REPLICA IDENTITY FULL; UPDATE things SET id = 6 WHERE id = 3"
    for statement in ("SELECT 1", *(HERE / "changes.sql").read_text().splitlines(), moves_long_values):
        capture.run(statement)
        capture.catch_up()
        assert run_rows(THINGS, capture.url("things"), **capture.options) == capture.run(THINGS)


def test_a_table_with_no_key_is_found_by_its_whole_rows(capture):
    for statement in (
        "INSERT INTO keyless VALUES ('a', 2), ('b', NULL); UPDATE keyless SET v = 3 WHERE v = 1",
        "ALTER TABLE keyless ADD w numeric(3, 1); UPDATE keyless SET w = 0.5 WHERE v = 3; DELETE FROM keyless WHERE k = 'b'",
        "TRUNCATE keyless; INSERT INTO keyless VALUES ('c', 1, 1)",
    ):
        capture.run(statement)
        capture.catch_up()
        sql = "SELECT * FROM keyless ORDER BY k, v"
        assert run_rows(sql, capture.url("keyless"), **capture.options) == capture.run(sql)


def random_statement(rng):
    order, other, customer, amount = (
        rng.randrange(60),
        rng.randrange(60),
        rng.randrange(12),
        rng.randint(-9999, 9999) / 100,
    )
    return rng.choice(
        [
            f"INSERT INTO orders VALUES ({order}, {customer}, {amount}, DATE '2026-01-01' + {other}) ON CONFLICT DO NOTHING",
            f"UPDATE orders SET amount = {amount}, customer = {customer} WHERE id = {order}",
            f"UPDATE orders SET id = {other} WHERE id = {order} AND {other} NOT IN (SELECT id FROM orders)",
            f"DELETE FROM orders WHERE id = {order} AND amount > {amount}",
            f"INSERT INTO customers VALUES ({customer}, 'r{other % 4}') ON CONFLICT (id) DO UPDATE SET region = excluded.region",
            f"DELETE FROM customers WHERE id = {order}",
        ]
    )


def test_a_join_of_two_tables_is_postgresqls_own_across_kills(capture, tmp_path):
    rng, sink, checkpoint = random.Random(31), OutTable(tmp_path / "out.duckdb"), tmp_path / "job.duckdb"
    streams = {table: capture.url(table) for table in ("orders", "customers")}
    options = {"streams": streams, "checkpoint": str(checkpoint), "to": sink.to, **capture.options}
    capture.catch_up()
    for round_number in range(6):
        with subprocess.Popen([sys.executable, "-c", FOLLOW, TOTALS, json.dumps(options)]) as job:
            try:
                for _ in range(80):
                    capture.run(random_statement(rng))
                    time.sleep(rng.random() / 20)
                assert job.poll() is None
            finally:
                job.kill()
        if round_number % 3 == 2:
            assert checkpoint.exists()
            capture.catch_up()
            ubik_duck.stream(TOTALS, **options).run()
            assert in_any_order(sink.rows()) == in_any_order(capture.run(TOTALS)) != []
