"""A PostgreSQL table as a source, on a real server."""

import json
import random
import threading
import time
from urllib.parse import quote

import pytest
from support import every, folded, in_any_order, refusal, rows_of, ubik
from support.jobs import OutTable
from support.postgres import PostgresTable

import ubik_duck
from scripts.postgres_server import PASSWORD, Postgres
from ubik_duck.api.inspection import describe_job

psycopg = pytest.importorskip("psycopg")
from ubik_duck.connectors.postgres.source.slot import Slot  # noqa: E402

pytestmark = pytest.mark.xdist_group("postgres")
LARGE = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 300) n)"  # stored apart from its row


class Job:
    """A query over tables in a schema of its own, into a DuckDB table."""

    def __init__(self, server, folder):
        self.server, self.folder, self._schema = server, folder, PostgresTable(server)
        self.run_sql, self.connect, self.sink = self._schema.run, self._schema.connect, OutTable(folder / "out.duckdb")
        self.checkpoint = folder / "job.duckdb"

    def url(self, table="t", **login):
        return self.server.url(f"{self._schema.schema}.{table}", **login)

    def stream(self, sql, tables="t", **options):
        options = {"checkpoint": self.checkpoint, "to": self.sink.to} | options
        return ubik_duck.stream(sql, streams={name: self.url(name) for name in tables}, **options)

    def check(self, sql, statements="", tables="t", **options):
        """Run some statements and then the job, whose table must be PostgreSQL's own answer."""
        self.run_sql(statements) if statements else None
        stats = self.stream(sql, tables, **options).run()
        assert in_any_order(self.sink.rows()) == in_any_order(self.run_sql(sql))
        return stats

    def slot(self):
        return describe_job(str(self.checkpoint))["streams"]["t"]["position"]["slot"]


@pytest.fixture
def job(postgres, tmp_path):
    yield Job(postgres, tmp_path)
    postgres.run("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE NOT active")


def until(stream, condition):
    """Run a followed stream until something holds, and return the changes that it has given."""
    steps, changes, deadline = stream.steps, [], time.monotonic() + 60
    while not condition(changes):
        assert time.monotonic() < deadline
        changes += rows_of(results.arrow()) if (results := next(steps)) else []
    return changes


def followed(stream):
    stream.steps = stream._live()
    return stream


@pytest.mark.parametrize(
    "table",
    ["id int PRIMARY KEY, k text, v int); --", "id int, k text, v int); ALTER TABLE t REPLICA IDENTITY FULL; --"],
)
def test_a_snapshot_and_then_every_kind_of_change(job, table):
    sql = "SELECT k, count(*), sum(v) FROM t GROUP BY k"
    job.run_sql(f"CREATE TABLE t ({table}")
    job.check(sql, "INSERT INTO t SELECT n, 'k' || n % 3, n % 2 FROM generate_series(1, 20) n", batch_rows=6)
    stats = job.check(
        sql,
        "UPDATE t SET k = NULL WHERE id < 4; DELETE FROM t WHERE id > 17; UPDATE t SET id = -id, v = 7 WHERE id = 9",
    )
    assert stats.rows_in < 40
    job.check(sql, "INSERT INTO t VALUES (50, 'a', 1); TRUNCATE t; INSERT INTO t VALUES (1, 'b', 2)", batch_rows=1)


@pytest.mark.parametrize("identity", ["DEFAULT", pytest.param("FULL", marks=pytest.mark.long)])
def test_a_large_value_stays_when_an_update_leaves_it_out(job, identity):
    sql = "SELECT id, v, md5(body), length(more) FROM t"
    job.run_sql(
        f"CREATE TABLE t (id int PRIMARY KEY, v int, body text, more text); ALTER TABLE t REPLICA IDENTITY {identity}"
    )
    job.check(sql, f"INSERT INTO t SELECT n, 0, {LARGE} || n, {LARGE} FROM generate_series(1, 3) n")
    job.check(
        sql,
        f"""UPDATE t SET v = 1; UPDATE t SET more = more || 'x' WHERE id = 1; UPDATE t SET id = id + 10 WHERE id < 3;
        UPDATE t SET id = 2 WHERE id = 11; UPDATE t SET body = NULL WHERE id = 3; UPDATE t SET v = 2;
        INSERT INTO t VALUES (4, 0, {LARGE}, 'short'); UPDATE t SET id = 5 WHERE id = 4""",
    )


def test_types_are_the_same_in_the_snapshot_and_in_changes(job):
    cases = {
        "bool": ("t", "BOOLEAN", "true"),
        "numeric(12,2)": ("-1.50", "DECIMAL(12,2)", "-1.50"),
        "numeric": ("0.25", "DOUBLE", "0.25"),
        "real": ("-Infinity", "FLOAT", "-inf"),
        "text": ('a,"b"\n', "VARCHAR", 'a,"b"\n'),
        "varchar(3)": ("", "VARCHAR", ""),
        "bytea": (r"\x00ff", "BLOB", r"\x00\xFF"),
        "date": ("0044-03-15 BC", "DATE", "0044-03-15 (BC)"),
        "timestamptz(3)": ("2026-01-01 10:00+02", "TIMESTAMP WITH TIME ZONE", "2026-01-01 08:00:00+00"),
        "timestamp": ("infinity", "TIMESTAMP", "infinity"),
        "interval": ("-1 month +3 days", "INTERVAL", "-1 month 3 days"),
        "jsonb": ('{"a": [1]}', "JSON", '{"a": [1]}'),
        "uuid": (zeros := "00000000-0000-0000-0000-000000000001", "UUID", zeros),
        "text[]": (r'{"a,\"b",NULL,"NULL"}', "VARCHAR[]", """['a,"b', NULL, 'NULL']"""),
        "positive[]": ("{1,2}", "INTEGER[]", "[1, 2]"),
        "inet": ("10.0.0.0/8", "VARCHAR", "10.0.0.0/8"),
    }
    columns = ", ".join(f"c{n} {kind}" for n, kind in enumerate(cases))
    job.run_sql(f"CREATE DOMAIN positive AS int CHECK (VALUE > 0); CREATE TABLE t (id serial PRIMARY KEY, {columns})")
    sql = "SELECT " + ", ".join(f"typeof(c{n}), c{n}::VARCHAR" for n in range(len(cases))) + " FROM t"
    for count in (1, 2):
        with job.connect() as con:
            con.execute(
                "INSERT INTO t VALUES (DEFAULT, " + ", ".join(f"$v${text}$v$" for text, _, _ in cases.values()) + ")"
            )
        job.stream(sql).run()
        assert job.sink.rows() == [tuple(part for _, *expected in cases.values() for part in expected)] * count


def test_a_value_that_duckdb_cannot_hold_is_a_bad_row(job):
    job.run_sql("CREATE TABLE t (id numeric PRIMARY KEY); INSERT INTO t VALUES (9007199254740992), (9007199254740993)")
    assert "9007199254740993" in refusal("BAD_ROW", job.stream("SELECT count(*) FROM t").run).message
    job.check("SELECT count(*) FROM t", schema="id DECIMAL(38, 0)")


@pytest.mark.slow
def test_partitions_are_one_table_however_they_change(job):
    sql = "SELECT id, v FROM t"
    job.run_sql("CREATE TABLE t (id int PRIMARY KEY, v int) PARTITION BY RANGE (id)")
    job.run_sql(
        "CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (5); CREATE TABLE high PARTITION OF t FOR VALUES FROM (5) TO (9)"
    )
    job.check(sql, "INSERT INTO t SELECT n, n FROM generate_series(1, 7) n")
    assert job.check(sql, "UPDATE t SET id = 8 WHERE id = 1; UPDATE high SET v = 0").rows_in < 14
    job.check(sql, "TRUNCATE low")
    job.check(sql, "ALTER TABLE t DETACH PARTITION high; INSERT INTO t VALUES (2, 2)")


PARTITIONED = """CREATE TYPE mood AS ENUM ('new'); CREATE TABLE t (id int PRIMARY KEY, v int, m mood) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (5); INSERT INTO t VALUES (1, 1, 'new')"""
UNLOGGED_CHANGES = [
    "ALTER TABLE t ALTER v TYPE int USING v * 100",
    "CREATE TABLE high PARTITION OF t FOR VALUES FROM (5) TO (9); INSERT INTO t VALUES (6, 6); DROP TABLE high",
    "ALTER TABLE t DETACH PARTITION low; UPDATE low SET v = 99; ALTER TABLE t ATTACH PARTITION low FOR VALUES FROM (0) TO (5)",
    "ALTER TYPE mood RENAME VALUE 'new' TO 'open'",
    """ALTER TABLE t DROP CONSTRAINT t_pkey; ALTER TABLE low REPLICA IDENTITY FULL; ALTER TABLE t REPLICA IDENTITY FULL;
        INSERT INTO t VALUES (1, 2); DELETE FROM t WHERE v = 2; ALTER TABLE t ADD PRIMARY KEY (id)""",
]


@pytest.mark.parametrize("statements", every(5, UNLOGGED_CHANGES))
def test_what_changes_rows_outside_the_log_takes_a_new_snapshot(job, statements):
    job.check("SELECT id, v, m FROM t", PARTITIONED)
    job.check("SELECT id, v, m FROM t", statements)


@pytest.mark.long
def test_the_snapshot_tells_what_it_waits_for_and_reads_a_table_that_is_rewritten_meanwhile(job, monkeypatch):
    job.run_sql("CREATE TABLE t (id int PRIMARY KEY, z int); INSERT INTO t VALUES (1, 1); CREATE TABLE other (n int)")
    create, rewrites = Slot.create, ["ALTER TABLE t ALTER z TYPE bigint"]

    def create_and_rewrite(*args):
        lsn = yield from create(*args)
        job.run_sql(rewrites.pop()) if rewrites else None
        return lsn

    monkeypatch.setattr(Slot, "create", create_and_rewrite)
    with job.connect() as con, pytest.warns(match="waits for open transactions"):
        con.execute("BEGIN; INSERT INTO other VALUES (1)")
        threading.Timer(4, con.execute, ["COMMIT"]).start()
        job.check("SELECT id FROM t")
    assert describe_job(str(job.checkpoint))["streams"]["t"]["backlog"] < 100_000


def test_an_address_in_from_may_name_its_user(job, monkeypatch):
    job.run_sql('CREATE TABLE t (id int PRIMARY KEY, a int, "A" int); INSERT INTO t VALUES (1, 2, 3)')
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    address = job.url().replace(f":{quote(PASSWORD, safe='')}@", "@")
    assert ubik_duck.stream(f"SELECT id FROM '{address}'").rows() == [{"id": 1}]
    assert "password" in refusal("USAGE", ubik_duck.stream, f"FROM '{job.url()}'").message
    assert (
        "case" in refusal("SOURCE_ERROR", lambda: ubik_duck.stream(f"""SELECT "A" FROM '{address}'""").rows()).message
    )


@pytest.mark.long
def test_a_skipped_row_does_not_come_back_without_its_large_value(job):
    sql = "SELECT id, v, length(body) FROM t"
    job.check(sql, "CREATE TABLE t (id int PRIMARY KEY, v numeric(4,2), body text); INSERT INTO t VALUES (0, 0, '')")
    job.run_sql(f"INSERT INTO t VALUES (1, 'NaN', {LARGE}); UPDATE t SET v = 5; UPDATE t SET v = 6")
    assert "ubik reset" in refusal("BAD_ROW", job.stream(sql).run).hint
    assert job.stream(sql, on_error="skip").run().rejected == 2
    assert job.sink.rows() == [(0, 6, 0)]


@pytest.mark.long
@pytest.mark.parametrize(("kind", "value"), [("numeric", "1e40"), ("numeric[]", "{1.5,12345678901234567891}")])
def test_a_whole_number_is_never_rounded(job, kind, value):
    job.run_sql(f"CREATE TABLE t (id int PRIMARY KEY, v {kind}); INSERT INTO t VALUES (1, '{value}')")
    refusal("BAD_ROW", job.stream("FROM t").run)


def test_columns_come_and_go(job):
    sql = "SELECT id, v FROM t"
    job.check(sql, "CREATE TABLE t (gone int, id int PRIMARY KEY, v int); INSERT INTO t VALUES (0, 1, 1), (0, 2, 2)")
    changes = (
        "UPDATE t SET v = 3 WHERE id = 1; ALTER TABLE t DROP gone, ADD more int DEFAULT 7; INSERT INTO t VALUES (3, 3)"
    )
    assert job.check(sql, changes).rows_in == 4
    job.check(sql, "ALTER TABLE t ALTER v TYPE smallint USING v * 2")
    job.run_sql("ALTER TABLE t DROP v")
    assert "column v" in refusal("SOURCE_CHANGED", lambda: job.stream(sql).run()).message


@pytest.mark.parametrize("emit", [None, pytest.param("changes", marks=pytest.mark.long)])
def test_evolve_reads_a_new_column_for_the_old_rows_too(job, emit):
    job.check("SELECT * FROM t", "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)", emit=emit)
    job.run_sql("ALTER TABLE t ADD v int DEFAULT 7; INSERT INTO t VALUES (2, 2)")
    assert "evolve" in refusal("SOURCE_CHANGED", lambda: job.stream("SELECT * FROM t", emit=emit).run()).hint
    job.check("SELECT * FROM t", evolve=True, emit=emit)


@pytest.mark.slow
def test_a_commit_shows_only_whole_transactions(job):
    job.run_sql("CREATE TABLE a (id int PRIMARY KEY, money int); CREATE TABLE b (LIKE a INCLUDING ALL)")
    job.run_sql("INSERT INTO a SELECT n, 10 FROM generate_series(1, 5) n; INSERT INTO b TABLE a")
    sql = "SELECT sum(money)::INT, max(money) FROM (FROM a UNION ALL FROM b)"

    def transfer():
        for _ in range(15):
            job.run_sql("UPDATE a SET money = money - 1; SELECT pg_sleep(0.005); UPDATE b SET money = money + 1")

    with followed(job.stream(sql, "ab", follow=True, batch_rows=2, to=None, checkpoint=None)) as stream:
        (writer := threading.Thread(target=transfer)).start()
        changes = until(stream, lambda changes: ("insert", 100, 25) in changes)
        writer.join()
    assert {total for _, total, _ in changes} == {100}
    assert folded(changes) == [(100, 25)]


def test_an_idle_table_lets_the_server_drop_its_log(job):
    job.run_sql("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE busy (n int)")
    with followed(job.stream("SELECT id FROM t", follow=True)) as stream:
        until(stream, lambda _: stream.stats.slot_bytes is not None)
        ((end,),) = job.run_sql("INSERT INTO busy SELECT generate_series(1, 999) RETURNING 1") and job.run_sql(
            "SELECT pg_current_wal_lsn()::text"
        )
        is_confirmed = f"SELECT 1 FROM pg_replication_slots WHERE active AND confirmed_flush_lsn >= '{end}'"
        until(stream, lambda _: job.run_sql(is_confirmed))


@pytest.mark.long
def test_a_lost_connection_and_a_restart_in_the_middle_of_a_transaction(job):
    job.run_sql("CREATE TABLE t (id int, pad text); ALTER TABLE t REPLICA IDENTITY FULL")
    with followed(job.stream("SELECT count(*) FROM t", follow=True, to=None, batch_rows=500)) as stream:
        changes = until(stream, lambda changes: changes)
        job.run_sql("INSERT INTO t SELECT n, repeat('x', 200) FROM generate_series(1, 100000) n")
        for _ in range(8):
            next(stream.steps)
        job.server.kill()
        job.server.start()
        changes += until(stream, lambda changes: changes)
    assert changes == [("insert", 0), ("delete", 0), ("insert", 100000)]


def test_a_slot_that_is_gone_or_ahead_is_a_changed_source(job, monkeypatch):
    job.check("SELECT id FROM t", "CREATE TABLE t (id int PRIMARY KEY)")
    slot = job.slot()
    job.run_sql("INSERT INTO t VALUES (1)")
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert json.loads(ubik("inspect", job.checkpoint).stdout)["slot_bytes"] > 0
    for statement, words in (
        ("pg_replication_slot_advance('{}', pg_current_wal_lsn())", "old copy"),
        ("pg_drop_replication_slot('{}')", "is gone"),
    ):
        job.run_sql(f"SELECT {statement.format(slot)}")
        assert words in refusal("SOURCE_CHANGED", job.stream("SELECT id FROM t").run).message


def test_reset_drops_the_slot_and_the_publication(job, monkeypatch):
    job.check("SELECT id FROM t", "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    name = job.slot()
    names = "SELECT slot_name FROM pg_replication_slots UNION ALL SELECT pubname FROM pg_publication"
    own = f"SELECT 1 FROM ({names}) n WHERE slot_name = '{name}'"
    assert "PGPASSWORD" in refusal("SOURCE_ERROR", ubik_duck.reset, job.checkpoint).hint
    assert len(job.run_sql(own)) == 2
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert f"the slot {name}" in ubik_duck.reset(job.checkpoint, sinks=True)["removed"]
    assert job.run_sql(own) == []
    job.check("SELECT id FROM t")


def test_each_hint_has_the_statement_that_is_needed(job):
    role, schema = f"r{random.randrange(10**9)}", job.url().split("=")[1].split(".")[0]
    job.run_sql(f"CREATE TABLE t (v int); INSERT INTO t VALUES (1); CREATE ROLE {role} LOGIN PASSWORD 'hunter2'")
    job.run_sql(f"GRANT USAGE ON SCHEMA {schema} TO {role}")

    def run():
        return ubik_duck.stream("FROM t", job.url(user=role, password="hunter2"), checkpoint=job.checkpoint).rows()

    for words in ("GRANT SELECT", "ALTER ROLE", "ALTER TABLE", "DROP PUBLICATION"):
        hint = refusal("SOURCE_ERROR", run).hint
        job.run_sql(hint[hint.index(words) :])
    assert run() == [{"v": 1}]
    assert b"hunter2" not in job.checkpoint.read_bytes()


@pytest.mark.long
def test_a_server_without_logical_replication(tmp_path):
    with Postgres() as server:
        server.run("CREATE TABLE t (id int PRIMARY KEY)")
        assert (
            "wal_level = logical"
            in refusal("SOURCE_ERROR", ubik_duck.stream, "FROM t", server.url("t"), follow=True).hint
        )


def test_one_run_and_a_lookup_need_no_slot_and_no_key(job):
    job.run_sql("CREATE VIEW t AS SELECT 1 AS k, 'one' AS name")
    assert ubik_duck.stream("FROM t", job.url()).rows() == [{"k": 1, "name": "one"}]
    assert ubik_duck.stream("SELECT name FROM e JOIN t USING (k)", [{"k": 1}], tables={"t": job.url()}).rows() == [
        {"name": "one"}
    ]
    assert "view" in refusal("SOURCE_ERROR", job.stream, "FROM t").message
