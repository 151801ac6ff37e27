"""A PostgreSQL table mirrors the result, on a real server."""

import json
import os
import signal
import socket
import threading
import traceback
import uuid

import duckdb
import pytest
from support import append, every, in_any_order, oracle, query, refusal, ubik
from support.jobs import LAST, ROWS, SUMS, TOP_TWO, UNKEYED, UNPAID, TableJob
from support.postgres import PostgresTable

import ubik_duck
from scripts.postgres_server import PASSWORD

pytest.importorskip("psycopg")
pytestmark = pytest.mark.xdist_group("postgres")

from ubik_duck.connectors.postgres import sink as postgres_sink  # noqa: E402
from ubik_duck.connectors.postgres.session import Session  # noqa: E402


@pytest.fixture
def sink(postgres):
    return PostgresTable(postgres)


@pytest.fixture
def job(tmp_path, sink):
    return lambda sql, **options: TableJob(tmp_path, sql, sink, **options)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(postgres_sink.PostgresTable, "patience", 0)


@pytest.mark.parametrize(
    ("sql", "emit"),
    every(
        10,
        [
            *((UNPAID, emit) for emit in ("updates", "final", "changes")),
            *((sql, "changes") for sql in (UNKEYED, TOP_TWO, LAST)),
            (TOP_TWO, "final"),
            ("SELECT sum(v) AS s FROM e HAVING s > 5", "updates"),
            ("SELECT k, unnest([min(v), max(v), sum(v)]) FROM e GROUP BY k", "updates"),
            (ROWS, "final"),
        ],
    ),
)
@pytest.mark.usefixtures("small_deliveries")
def test_a_table_is_the_result_after_each_run(job, sql, emit):
    job = job(sql, emit=emit, batch_rows=3)
    assert job.gives_the_answer(("a", 1), ("b", 1), (None, 5), ("c", 1))
    assert job.gives_the_answer(("a", -1), (None, -5), ("b", 3), ("d", -2))
    assert job.gives_the_answer(("a", 9), ("b", -4), ("c", -1))


@pytest.mark.parametrize("sql", [UNKEYED, UNPAID])
@pytest.mark.long
def test_one_delivery_may_span_commits(job, sql):
    job = job(sql, emit="changes", batch_rows=1)
    job.run(("a", 1), ("b", 1), ("c", 1))
    changes = job.stream(("a", -1), ("a", 2), ("b", 1), ("b", -2), ("d", 4), ("d", -4)).rows()
    assert len(changes) >= 7 and job.is_right()


@pytest.mark.parametrize("emit", every(2, ["changes", "final"]))
@pytest.mark.usefixtures("small_deliveries")
def test_no_part_of_a_commit_is_shown(job, monkeypatch, emit):
    job, shown = job(TOP_TWO.replace("2", "3"), emit=emit), []
    before = job.run(("a", 1), ("b", 2), ("c", 3))
    deliver = postgres_sink.PostgresTable.deliver
    monkeypatch.setattr(
        postgres_sink.PostgresTable, "deliver", lambda *args: [deliver(*args), shown.append(job.rows())][0]
    )
    assert job.gives_the_answer(("a", 5), ("b", 7))
    assert len(shown) > 1 and shown[:-1] == [before] * (len(shown) - 1)
    assert not job.execute("TABLE ubik_staged")


def stopped_with_staged_rows(job):
    job = job(UNKEYED, emit="changes", schema="v BIGINT")
    job.run(("a", 2), ("b", 3))
    with job.stream(("a", 2), ("b", 3), ("c", 7), ("d", 8), ("e", 9)) as stream:
        next(stream), next(stream)
    return job


@pytest.mark.long
@pytest.mark.usefixtures("small_deliveries")
def test_the_table_and_its_staged_rows_follow_a_wider_type(job):
    assert stopped_with_staged_rows(job).run(("a", 0.5), schema="v DOUBLE") == [(4.5,), (6,), (7,), (8,), (9,)]


@pytest.mark.long
@pytest.mark.usefixtures("small_deliveries")
def test_staged_rows_that_are_lost_are_noticed(job):
    job = stopped_with_staged_rows(job)
    job.execute("TRUNCATE ubik_staged")
    assert "no longer has" in refusal("SINK_ERROR", job.run).message


@pytest.mark.long
@pytest.mark.parametrize("value", ["max(v)", "[max(v)]", "{'top': max(v)}"])
def test_a_delete_finds_its_row_after_the_type_has_changed(job, value):
    job = job(f"SELECT {value} AS top FROM e GROUP BY k", emit="changes")
    job.run(("a", 2), ("b", 2))
    assert job.gives_the_answer(("a", 3.5), schema="v DOUBLE")


@pytest.mark.long
def test_a_column_that_was_only_null_takes_its_type(job):
    job = job(ROWS)
    job.run(("a", None))
    assert job.run(("b", 2)) == [("a", None), ("b", 2)]


@pytest.mark.long
def test_the_table_gains_the_columns_of_an_evolved_job(job):
    job = job(SUMS)
    job.run(("a", 1), ("b", 2))
    job.sql = "SELECT k, sum(v) + 1 AS next, sum(v) AS s FROM e GROUP BY k"
    assert job.run(("a", 2), evolve=True) == [("a", 3, 4), ("b", 2, 3)]


@pytest.mark.long
def test_a_followed_backfill_that_is_now_empty_empties_the_table(job):
    job = job(f"{UNPAID} ORDER BY due LIMIT 1")
    job.run(("a", 1))
    assert job.run(("a", -1), flush=False) == [("a", 1)]
    assert job.follow() == []


# A value in DuckDB, its type in PostgreSQL, and how that spells it.
VALUES = [
    ("true", "boolean", "true"),
    ("255::UTINYINT", "smallint", "255"),
    ("4294967295::UINTEGER", "bigint", "4294967295"),
    (f"{2**64 - 1}::UBIGINT", "numeric", str(2**64 - 1)),
    (f"'{-(2**127)}'::HUGEINT", "numeric", str(-(2**127))),
    (f"'{2**128 - 1}'::UHUGEINT", "numeric", str(2**128 - 1)),
    (f"'{10**60}'::BIGNUM", "numeric", str(10**60)),
    ("-0.123::DECIMAL(3, 3)", "numeric", "-0.123"),
    ("0.1::DOUBLE + 0.2", "double precision", "0.30000000000000004"),
    ("'5e-324'::DOUBLE", "double precision", "5e-324"),
    ("-'nan'::DOUBLE", "double precision", "NaN"),
    ("'-0.0'::DOUBLE", "double precision", "-0"),
    ("'-inf'::FLOAT", "real", "-Infinity"),
    ("'3.4028235e38'::FLOAT", "real", "3.4028235e+38"),
    ("'a\tb\n\\.\r\\N \"é🦆'", "text", 'a\tb\n\\.\r\\N "é🦆'),
    ("''", "text", ""),
    ("NULL", "text", None),
    ("'b'::ENUM('a', 'b')", "text", "b"),
    (r"'\x00\xFF\x5C'::BLOB", "bytea", r"\x00ff5c"),
    ("'0101'::BIT", "bit varying", "0101"),
    (f"'{uuid.UUID(int=2**127 + 1)}'::UUID", "uuid", str(uuid.UUID(int=2**127 + 1))),
    ("DATE '0044-03-15 (BC)'", "date", "0044-03-15 BC"),
    ("DATE '0001-02-03'", "date", "0001-02-03"),
    ("DATE '12345-01-02'", "date", "12345-01-02"),
    ("DATE '-infinity'", "date", "-infinity"),
    ("TIME '24:00:00'", "time without time zone", "24:00:00"),
    ("TIMETZ '01:02:03.000004-15:59:59'", "time with time zone", "01:02:03.000004-15:59:59"),
    ("TIMESTAMP '0044-03-15 (BC) 12:00:00.000001'", "timestamp without time zone", "0044-03-15 12:00:00.000001 BC"),
    ("TIMESTAMP_S 'infinity'", "timestamp without time zone", "infinity"),
    ("TIMESTAMPTZ '0044-03-15 (BC) 12:00:00+02'", "timestamp with time zone", "0044-03-15 10:00:00+00 BC"),
    ("INTERVAL '-14 months 3 days -0.000001 seconds'", "interval", "-1 years -2 mons +3 days -00:00:00.000001"),
    ("""'{"b": 1,  "a": 2}'::JSON""", "json", '{"b": 1,  "a": 2}'),
    ("""['NULL', NULL, '', 'a"\\,{\t']""", "text[]", '{"NULL",NULL,"","a\\"\\\\,{\t"}'),
    ("[]::BIGINT[]", "bigint[]", "{}"),
    ("NULL::BIGINT[]", "bigint[]", None),
    (r"['\x00'::BLOB]::BLOB[1]", "bytea[]", r'{"\\x00"}'),
    ("[DATE '0044-03-15 (BC)']", "date[]", '{"0044-03-15 BC"}'),
    ("[[1], [2, NULL], NULL, []]", "jsonb", "[[1], [2, null], null, []]"),
    (f"{{'a': {2**100}, 'b': 'nan'::DOUBLE, 'c': '\n'}}", "jsonb", f'{{"a": {2**100}, "b": "NaN", "c": "\\n"}}'),
    ("NULL::STRUCT(a INTEGER)", "jsonb", None),
    ("(1, 'a')", "jsonb", '[1, "a"]'),
    ("[TIMESTAMP_NS '2026-01-01 00:00:00.000000001']", "jsonb", '["2026-01-01 00:00:00.000000001"]'),
    ("MAP {'b': 1, 'a': 2}", "json", '{"b":1,"a":2}'),
]


@pytest.mark.parametrize("key", every(2, ["", "k,"]), ids=["by row", "by key"])
def test_values_survive_and_find_their_rows(job, key):
    values = ", ".join(f"{sql} AS v{i}" for i, (sql, _, _) in enumerate(VALUES))
    job = job(f"SELECT {key} count(*) AS n, {values} FROM e GROUP BY k", emit="changes")
    job.stream(("a", 1)).run()
    job.stream(("a", 1)).run()
    (row,) = job.execute(
        f"SELECT n, {', '.join(f'pg_typeof(v{i})::text, v{i}::text' for i in range(len(VALUES)))} FROM out"
    )
    assert row[0] == 2
    assert list(zip(row[1::2], row[2::2], strict=True)) == [(kind, text) for _, kind, text in VALUES]


def test_every_type_of_duckdb_is_mapped_or_refused(sink):
    from ubik_duck.connectors.postgres.columns import postgres_type

    everything = oracle().sql("FROM test_all_types()")
    mapped = dict(zip(everything.columns, map(postgres_type, everything.types), strict=True))
    refused = {name for name, kind in mapped.items() if not kind}
    assert refused == {"timestamp_ns", "timestamp_tz_ns", "time_ns", "union", "geometry"}
    sink.run("SELECT " + ", ".join(f"NULL::{kind}" for kind in mapped.values() if kind))


@pytest.mark.parametrize(
    ("column", "words"),
    [("k::TIMESTAMP_NS AS t", "TIMESTAMP_NS"), ("k AS xmin", "xmin"), (f"k AS {'é' * 32}", "63 bytes")],
)
def test_what_a_table_cannot_hold_is_refused_at_plan_time(job, column, words):
    assert words in refusal("NOT_SUPPORTED", job(f"SELECT {column} FROM e").stream, ("2026-01-01", 1)).message


def test_odd_names_and_long_keys(job, sink):
    job = job('SELECT k AS "a""b %s $1", sum(v) AS "Select", 1 AS c0, 2 AS step, 3 AS c0 FROM e GROUP BY k')
    job.options["to"] = sink.server.url(f'{sink.schema}."O.dd ""%25s\'"')
    long = os.urandom(20_000).hex()
    for _ in range(2):
        job.stream((long, 1), (None, 2)).run()
    shown = job.execute('SELECT "a""b %s $1", "Select", c0_1 FROM "O.dd ""%s\'" ORDER BY 2')
    assert shown == [(long, 2, 3), (None, 4, 3)]


@pytest.mark.long
def test_text_with_a_nul_waits_for_a_column_of_bytes(job):
    job = job("SELECT sum(v) AS s, k FROM e GROUP BY k")
    job.run(("\\b", 1))
    error = refusal("BAD_ROW", job.run, ("a\0", 2), ("\\b", 2))
    assert '"k" has a NUL' in error.message
    job.execute(error.hint.split(": ")[-1].replace("...", "out"))
    assert job.run() == [(2, b"a\0"), (3, b"\\b")]


@pytest.mark.long
def test_a_date_out_of_range_waits_for_a_column_of_text(job):
    job = job("SELECT DATE '2026-01-01' - v::INTEGER AS day FROM e")
    job.run(("a", 0))
    assert "out of range" in refusal("BAD_ROW", job.run, ("a", 3_000_000)).message
    job.execute("ALTER TABLE out ALTER day TYPE text")
    assert job.run() == in_any_order(query(oracle(), f"SELECT (DATE '2026-01-01' - v::INT)::TEXT FROM '{job.source}'"))


@pytest.mark.parametrize(
    "made",
    every(
        3,
        [
            "(id serial, s integer NOT NULL, k varchar(3) PRIMARY KEY, note text DEFAULT 'mine')",
            "(k text, s double precision) PARTITION BY LIST (k); CREATE TABLE a PARTITION OF out FOR VALUES IN ('a');"
            "CREATE TABLE rest PARTITION OF out DEFAULT",
            "AS SELECT ''::char(1) COLLATE \"POSIX\" AS k, 0::numeric(9, 2) AS s LIMIT 0",
        ],
    ),
)
def test_a_table_that_the_user_has_made(job, made):
    job = job("SELECT k AS K, sum(v) AS s FROM e GROUP BY k", emit="updates")
    job.execute(f"CREATE TABLE out {made}")
    job.run(("a", 1), ("b", 2))
    job.run(("a", 2))
    assert job.execute("SELECT k, s FROM out ORDER BY k") == [("a", 3), ("b", 2)]


@pytest.mark.parametrize(
    ("made", "code", "words"),
    every(
        3,
        [
            ("(k text, v numeric(9, 1))", "BAD_ROW", "would change '0.25'"),
            ("(k varchar(2), v real)", "BAD_ROW", "would change 'abc'"),
            ("(k text)", "SINK_ERROR", 'no column "v"'),
        ],
    ),
)
def test_a_table_that_does_not_fit_is_refused_with_its_fix(job, made, code, words):
    job = job(ROWS)
    job.execute(f"CREATE TABLE out {made}")
    error = refusal(code, job.run, ("abc", 0.25))
    assert words in error.message and not job.rows()
    job.execute(error.hint.split(": ")[-1])
    assert job.run() == [("abc", 0.25)]


@pytest.mark.parametrize(
    ("made", "words"),
    every(2, [("TABLE out AS SELECT 'a' AS k, 1 AS v", "did not write"), ("VIEW out AS SELECT 1 AS k", "not a table")]),
)
def test_what_is_not_an_empty_table_is_left_alone(job, made, words):
    job = job(ROWS)
    job.execute(f"CREATE {made}")
    assert words in refusal("SINK_ERROR", job.run, ("a", 1)).message


@pytest.mark.long
def test_rows_that_others_delete_can_be_accepted_for_good(job):
    job = job(ROWS)
    job.run(("a", 1), ("b", 2))
    job.execute("DELETE FROM out WHERE k = 'a'")
    job.execute(refusal("SINK_ERROR", job.run, ("c", 3)).hint.split(": ")[-1])
    job.run()
    job.execute("DELETE FROM out WHERE k = 'b'")
    assert job.run(("d", 4)) == [("c", 3), ("d", 4)]


@pytest.mark.long
def test_a_running_job_notices_a_truncated_table(job):
    job = job(ROWS, batch_rows=1)
    with job.stream(*[("a", 1)] * 4) as stream:
        next(stream), next(stream), next(stream)
        job.table.empty()
        assert "no longer has" in refusal("SINK_ERROR", next, stream).message


@pytest.mark.long
@pytest.mark.parametrize("sql", [SUMS, "SELECT sum(v) AS s FROM e GROUP BY k"], ids=["by key", "by row"])
def test_a_delivery_reads_only_the_rows_that_it_changes(job, monkeypatch, sql):
    job, read = job(sql, emit="changes"), []
    job.run(*((f"k{i}", i // 5000) for i in range(20_000)))
    job.execute("ANALYZE out")
    write = postgres_sink.PostgresTable.write
    so_far = f"""SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables
        WHERE schemaname = '{job.table.schema}' AND relname = 'out'"""

    def measured(self, delivery):
        write(self, delivery)
        read.append(self._session.value(so_far))
        self._session.run("SELECT pg_stat_force_next_flush()")

    monkeypatch.setattr(postgres_sink.PostgresTable, "write", measured)
    assert job.gives_the_answer(*((f"k{i}", 1) for i in range(300)), batch_rows=100)
    assert len(read) >= 3 and read[0] >= 20_000 and max(read[1:]) <= 300


@pytest.fixture
def role(sink):
    """It may connect, and no more."""
    name = f"role_{sink.schema}"
    sink.run(f"CREATE ROLE {name} LOGIN PASSWORD 'p@ss/w?rd&%'; REVOKE TEMP ON DATABASE postgres FROM PUBLIC")
    sink.to = sink.server.url(f"{sink.schema}.out", name, "p%40ss%2Fw%3Frd%26%25")
    return name


@pytest.mark.usefixtures("small_deliveries")
def test_the_documented_permissions_are_enough(job, sink, role):
    job = job(SUMS)
    assert "permission denied for schema" in refusal("SINK_ERROR", job.run, ("a", 1), ("b", 1), ("c", 1)).message
    sink.run(f"GRANT USAGE, CREATE ON SCHEMA {sink.schema} TO {role}; GRANT TEMP ON DATABASE postgres TO {role}")
    assert job.gives_the_answer() and job.gives_the_answer(("a", 2))


@pytest.mark.long
def test_a_role_that_owns_nothing_can_write(job, sink, role, tmp_path):
    (tmp_path / "other").mkdir()
    TableJob(tmp_path / "other", ROWS, sink, to=sink.server.url(f"{sink.schema}.other")).stream(("a", 1)).run()
    sink.run(f"""
        CREATE TABLE out (k text, s bigint); GRANT SELECT, INSERT, DELETE ON out TO {role};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ubik_deliveries, ubik_staged TO {role};
        GRANT USAGE ON SCHEMA {sink.schema} TO {role}; GRANT TEMP ON DATABASE postgres TO {role}""")
    job = job(SUMS)
    sink.run(refusal("SINK_ERROR", job.run, ("a", 1)).hint.split(": ")[-1])
    assert job.gives_the_answer() and job.gives_the_answer(("a", 2))


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        (PASSWORD, "hunter2", "password authentication failed"),
        ("/postgres?", "/nowhere?", '"nowhere" does not exist'),
        ("?", "?sslmode=require&", "does not support SSL"),
    ],
)
def test_a_lasting_refusal_is_not_waited_out(job, sink, right, wrong, cause, impatient):
    error = refusal("SINK_ERROR", job(ROWS, to=sink.to.replace(right, wrong)).run, ("a", 1))
    assert type(error) is ubik_duck.UbikError and cause in error.message
    assert "hunter2" not in "".join(traceback.format_exception(error))


def test_no_password_is_kept_or_shown_and_another_is_the_same_job(job, sink, monkeypatch):
    job, bare = job(SUMS), sink.to.replace(f":{PASSWORD}", "")
    job.run(("a", 1))
    with job.stream(("a", 1), to=f"{bare}&password={PASSWORD}&connect_timeout=9") as stream:
        shown = [stream.explain(), repr(stream), repr(stream._job.own.target), repr(stream._job.options)]
        stream.run()
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert job.run(("a", 1), to=bare.replace("postgresql:", "postgres:")) == [("a", 3)]
    shown.append(ubik("inspect", job.options["checkpoint"]).stdout)
    assert bare in shown[0] and bare in shown[-1] and PASSWORD not in str(shown)
    assert PASSWORD.encode() not in job.options["checkpoint"].read_bytes()


@pytest.mark.long
def test_libpqs_variables_and_the_search_path_say_where(job, sink, monkeypatch):
    place = {
        "HOST": "127.0.0.1",
        "PORT": sink.server.port,
        "USER": "tester",
        "PASSWORD": PASSWORD,
        "DATABASE": "postgres",
    }
    for name, value in (place | {"OPTIONS": f"-c search_path={sink.schema} -c DateStyle=German"}).items():
        monkeypatch.setenv(f"PG{name}", str(value))
    assert job(ROWS, to="postgresql://?table=OUT").gives_the_answer(("a", 1))


@pytest.mark.long
def test_the_plugin_shows_no_password(sink, tmp_path):
    source, to = append(tmp_path / "e.ndjson", [{"k": 1}]), sink.to.replace(PASSWORD, "hunter2")
    for address in (to, to.replace("?", "")):
        with pytest.raises(duckdb.Error, match="SINK_ERROR|USAGE") as caught:  # noqa: RUF043
            ubik_duck.connect().execute(
                """FROM ubik_stream('FROM e', source := ?, "to" := ?)""", [source, address]
            ).fetchall()
        assert "hunter2" not in str(caught.value)


@pytest.mark.long
@pytest.mark.parametrize("end", ["stop", "kill"])
def test_a_followed_job_outlasts_a_restart(job, postgres, end):
    job = job(SUMS, follow=True)
    with job.stream(("a", 1), ("b", 1)) as stream:
        steps = stream._live()
        next(filter(None, steps))
        getattr(postgres, end)()
        try:
            append(job.source, [{"ts": "2026-01-02 00:00:00", "k": "a", "v": 5}])
            while stream.stats.rows_in < 3:
                assert not next(steps)
        finally:
            postgres.start()
        next(filter(None, steps))
    assert job.is_right()


@pytest.mark.long
def test_a_held_table_and_a_silent_server_are_given_up_on(job, sink, impatient):
    job = job(ROWS)
    job.run(("a", 1))
    with sink.connect() as con, con.transaction():
        con.execute("LOCK out")
        assert "lock timeout" in refusal("SINK_ERROR", job.run, ("b", 1)).message
    assert job.gives_the_answer()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        to = f"postgresql://127.0.0.1:{silent.getsockname()[1]}/db?table=t&connect_timeout=2"
        assert "timeout" in refusal("SINK_ERROR", job.run, to=to, checkpoint=None).message


@pytest.mark.long
def test_a_server_that_freezes_is_given_up_on(job, sink, postgres, impatient, monkeypatch):
    monkeypatch.setattr("ubik_duck.connectors.postgres.session._PROBE_SECONDS", 0.1)
    job = job(ROWS, to=f"{sink.to}&connect_timeout=2&application_name={sink.schema}")
    with job.stream(("a", 1), ("b", 2), batch_rows=1) as stream:
        next(stream)
        session = f"SELECT pid FROM pg_stat_activity WHERE application_name = '{sink.schema}' ORDER BY backend_start"
        frozen = [sink.run(session)[0][0], postgres.process.pid]
        try:
            for pid in frozen:
                os.kill(pid, signal.SIGSTOP)
            assert "unavailable" in refusal("SINK_ERROR", next, stream).message
        finally:
            for pid in frozen:
                os.kill(pid, signal.SIGCONT)
    assert job.gives_the_answer()


@pytest.mark.long
def test_a_commit_that_is_still_under_way_is_not_repeated(job, monkeypatch):
    job, run, zombies = job(ROWS), Session.run, []
    job.run(("a", 1))

    def die_before_commit(self, sql, *parameters):
        if sql == "COMMIT" and self.value("SELECT pg_current_xact_id_if_assigned() IS NOT NULL"):
            zombies.append(self._con)
            self._con = None
            raise ZeroDivisionError
        return run(self, sql, *parameters)

    with monkeypatch.context() as patch:
        patch.setattr(Session, "run", die_before_commit)
        with pytest.raises(ZeroDivisionError):
            job.run(("b", 2))
    (zombie,) = zombies

    def commit_once_awaited():
        while not zombie.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount:
            pass
        zombie.execute("COMMIT")
        zombie.close()

    threading.Thread(target=commit_once_awaited, daemon=True).start()
    assert job.gives_the_answer(("c", 3))


@pytest.mark.long
def test_a_job_file_takes_the_password_from_a_variable(sink, role, tmp_path):
    sink.run(f"GRANT USAGE, CREATE ON SCHEMA {sink.schema} TO {role}")
    append(tmp_path / "e.ndjson", [{"k": 1}])
    to = sink.server.url(f"{sink.schema}.out", role, "${DB_PASSWORD}")
    (tmp_path / "job.toml").write_text(
        f'query = "FROM e"\nsource = "e.ndjson"\ncheckpoint = "j"\nto = {json.dumps(to)}'
    )
    done = ubik("--job", tmp_path / "job.toml", env=os.environ | {"DB_PASSWORD": "p@ss/w?rd&%"})
    assert not done.stderr and sink.ids() == [1]
