"""ubik_stream and the shims, on real connections."""

import gc
import os
import threading
import time

import duckdb
import pytest
from support import append, assert_close, at, every, query

import ubik_duck
from ubik_duck.api import inspection
from ubik_duck.duck.quoting import ident
from ubik_duck.job.spec import JobSpec
from ubik_duck.udaf import registry, shims

TOTALS = "SELECT k, sum(v) AS total FROM e GROUP BY k"
MINUTES = "SELECT window_start AS w, count(*) AS n FROM e GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE)"


@pytest.fixture(scope="module")
def con():
    con = ubik_duck.connect()
    con.execute("""CREATE TABLE t AS SELECT i % 3 AS g, i AS x, i / 2 AS y, i % 2 = 0 AS c, [i, i + 1] AS xs, 's' || i % 4 AS s
        FROM range(20) r(i)""").fetchall()
    return con


@pytest.fixture
def source(tmp_path):
    return append(tmp_path / "it's.ndjson", [at(1, k="a", v=1), at(2, k="b", v=2), at(70, k="a", v=4)])


def call(sql, source, **options):
    def text(value):
        return "'" + str(value).replace("'", "''") + "'"

    return f"ubik_stream({', '.join([text(sql), text(source), *(f'{name} := {text(value)}' for name, value in options.items())])})"


def test_is_a_table_expression(con, source, tmp_path):
    stream = call(TOTALS, source)
    assert [str(kind) for kind in con.sql(f"FROM {stream}").types] == ["VARCHAR", "HUGEINT"]
    assert con.execute("FROM ubik_stream(?, ?, batch_rows := ?)", [TOTALS, source, 1]).fetchall() == [
        ("a", 5),
        ("b", 2),
    ]
    assert query(
        con, f"WITH s AS (FROM {stream}) SELECT s.k, s.total + o.total FROM s JOIN {stream} o USING (k) ORDER BY 1"
    ) == [("a", 10), ("b", 4)]
    con.execute(f"BEGIN; CREATE TEMP TABLE kept AS FROM {stream}; INSERT INTO kept FROM {stream}; COMMIT").fetchall()
    assert query(con, "SELECT count(*), sum(total) FROM kept") == [(4, 14)]
    con.execute(f"COPY (FROM {stream}) TO '{tmp_path}/out.csv'").fetchall()
    assert (tmp_path / "out.csv").read_text() == "k,total\na,5\nb,2\n"
    assert query(con.cursor(), f"FROM {stream}") == [("a", 5), ("b", 2)]


def test_options_take_sql_values(con, source):
    con.execute("CREATE OR REPLACE TABLE labels AS SELECT 'a' AS k, 'Ant' AS label").fetchall()
    options = "watermark_delay := INTERVAL 5 SECOND, schema := {v: 'DOUBLE'}, tables := {names: 'labels'}"
    sql = "SELECT label, sum(v) FROM e JOIN names USING (k) GROUP BY 1"
    assert con.execute(f"FROM ubik_stream(?, ?, {options})", [sql, source]).fetchall() == [("Ant", 5.0)]


def test_a_table_may_be_any_path(con, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "labels.csv").write_text("k,label\na,Ant\n")
    joined = "FROM ubik_stream('SELECT DISTINCT label FROM e JOIN names USING (k)', ?, tables := {names: ?})"
    assert con.execute(joined, [source, "./*.csv"]).fetchall() == [("Ant",)]
    for place, code in (("missing.csv", "SOURCE_ERROR"), (".missing", "SOURCE_ERROR"), (None, "USAGE")):
        with pytest.raises(duckdb.Error, match=f"{code}: In tables, names"):
            con.execute(joined, [source, place])


def test_binding_only_plans(con, source, tmp_path):
    stream = call(TOTALS, source, checkpoint=tmp_path / "job.duckdb")
    assert [row[0] for row in query(con, f"DESCRIBE FROM {stream}")] == ["k", "total"]
    con.execute(f"EXPLAIN FROM {stream}").fetchall()
    assert not (tmp_path / "job.duckdb").exists()
    with pytest.raises(duckdb.Error, match="DURABILITY_NOT_SUPPORTED"):
        con.execute(f"DESCRIBE FROM {call('SELECT reservoir_quantile(v, 0.5) FROM e', source)}")


def test_limit_ends_a_followed_source_and_lets_go(con, source, tmp_path):
    stream = call("SELECT v FROM e", source, follow=True, checkpoint=tmp_path / "job.duckdb")
    for _ in range(2):
        assert con.execute(f"FROM {stream} LIMIT 2").fetchall() == [(1,), (2,)]
        assert not (tmp_path / "job.duckdb.lock").exists()


@pytest.mark.slow
def test_interrupt_ends_a_followed_source(con, source, tmp_path):
    threading.Timer(1, con.interrupt).start()
    with pytest.raises(duckdb.InterruptException):
        con.execute(
            f"SELECT count(*) FROM {call(MINUTES, source, follow=True, checkpoint=tmp_path / 'job.duckdb')}"
        ).fetchall()
    assert query(con, f"SELECT n FROM ubik_state('{tmp_path}/job.duckdb')") == [(1,)]


def test_ctrl_c_reads_as_it_does_in_any_query(source, monkeypatch):
    def interrupted(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("ubik_duck.stream_driver._commit", interrupted)
    con = ubik_duck.connect(config={"threads": 1})
    for follow in (True, False):
        with pytest.raises(RuntimeError, match=r"^Query interrupted$"):
            con.execute(f"CREATE TABLE part AS FROM {call('FROM e', source, follow=follow)}").fetchall()
    assert query(con, "SHOW TABLES") == []


@pytest.mark.parametrize("reading", ["FROM {}", "SELECT count(*) FROM {} WHERE k > 0", "FROM in_python"])
def test_an_error_while_it_runs_is_not_buried_in_a_traceback(con, source, reading):
    with pytest.raises(ubik_duck.UbikError, match="BAD_ROW") as expected:
        ubik_duck.stream("SELECT k FROM e", source, schema="k INTEGER").arrow()
    with ubik_duck.stream("SELECT k FROM e", source, schema="k INTEGER") as in_python:
        con.register("in_python", in_python)
        with pytest.raises(duckdb.Error) as raised:
            query(con, reading.format(call("SELECT k FROM e", source, schema="k INTEGER")))
        con.unregister("in_python")
    before, _, after = str(raised.value).partition(str(expected.value))
    assert "\n" not in before
    assert before != str(raised.value) and after.count('  File "') <= (0 if reading == "FROM {}" else 2)


def test_appended_updates_come_with_a_warning(con, source, tmp_path):
    with pytest.warns(UserWarning, match="must not be summed"):
        query(
            con, f"""DESCRIBE FROM ubik_stream('{TOTALS}', $${source}$$, follow := true, "to" := '{tmp_path}/o.csv')"""
        )


@pytest.mark.parametrize("options", every(2, [{}, {"watermark_delay": "0s"}]))
def test_with_a_checkpoint_it_is_kept_incrementally(con, source, tmp_path, options):
    stream = call(MINUTES, source, checkpoint=tmp_path / "job.duckdb", **options)
    assert query(con, f"SELECT n FROM {stream} UNION ALL SELECT n FROM {stream}") == [(2,), (1,)] * 2
    append(source, [at(71), at(3), at(130)])
    assert query(con, f"SELECT n FROM {stream}") == [(2 if options else 3,), (2,), (1,)]
    assert query(con, f"SELECT reason FROM ubik_rejects('{tmp_path}/job.duckdb')") == [("late",)] * len(options)
    assert inspection.describe_job(str(tmp_path / "job.duckdb"))["rows_in"] == 6


def test_a_plain_group_by_is_whole_each_time(con, source, tmp_path):
    checkpoint = tmp_path / "job.duckdb"
    assert query(con, f"FROM {call(TOTALS, source, checkpoint=checkpoint)}") == [("a", 5), ("b", 2)]
    assert query(con, f"FROM {call(TOTALS, source, checkpoint=checkpoint, follow=True)} LIMIT 2") == [
        ("a", 5),
        ("b", 2),
    ]
    append(source, [at(80, k="b", v=10)])
    assert query(con, f"FROM {call(TOTALS, source, checkpoint=checkpoint)}") == [("a", 5), ("b", 12)]


def test_one_decimal_far_into_the_file_decides_the_type(con, tmp_path):
    source = append(tmp_path / "e.ndjson", [{"k": "a", "v": 0.5 if i == 31_234 else 1} for i in range(50_000)])
    assert query(con, f"FROM {call(TOTALS, source)}") == [("a", 49_999.5)]


@pytest.mark.parametrize(
    "aggregate",
    every(5, [
        "sumIf(x, c)", "modeIf(s, c)", "quantileIf(x, 0.25, c)", "quantileArray(xs, [0.1, 0.9])",
        "avgState(x)", "countState()",
        "sumMap(x, s)", "string_aggMap(s, ';', c)", "avgForEach(xs)", "listDistinct(s)", "sumResample(y, x, 0, 10, 4)",
        "minArgMax(x, s)", "maxOrNull(s)", "meanOrDefault(y)", "corrIf(x, y, c)", "sumTuple({a: x, b: y})", "sumSimpleState(x)",
        "approx_count_distinctIf(s, c)",
    ]),
)  # fmt: skip
def test_shims_agree_with_streams(con, aggregate):
    sql = f"SELECT g, {aggregate} AS v FROM t GROUP BY g ORDER BY g"
    expected = ubik_duck.stream(sql, con.table("t").to_arrow_table(), batch_rows=7).arrow()
    assert con.sql(sql).to_arrow_table().schema == expected.schema
    assert_close(con.sql(sql).to_arrow_table().to_pylist(), expected.to_pylist())


def test_every_shim_exists(con):
    for name, _ in shims.chains():
        with pytest.raises(duckdb.BinderException, match="does not support the supplied arguments"):
            con.sql(f"SELECT {name}({', '.join('0' * 12)})")


def test_shims_merge_states_and_have_our_sketches(con):
    assert query(con, "SELECT avgMerge(st) FROM (SELECT avgState(x) AS st FROM t GROUP BY g)") == [(9.5,)]
    assert query(con, "SELECT ubik_approx_quantile(x, 1), ubik_approx_count_distinct(s) FROM t") == [(19, 4)]
    assert query(con, "FROM ubik_query('SELECT sumArrayIf(xs, x < 2) FROM t')") == [(4,)]
    assert ("first", True) in query(con, "SELECT name, order_dependent FROM ubik_aggregates()")
    with pytest.raises(duckdb.Error, match="sumMerge cannot merge a state of avg"):
        con.sql("SELECT sumMerge(st) FROM (SELECT avgState(x) AS st FROM t)")


def test_no_macro_hides_a_function_of_duckdbs(con):
    ubik_duck.register_aggregate("null", update=len, result_type="BIGINT")  # with If, it spells nullif
    try:
        listing = "SELECT DISTINCT lower(function_name) FROM duckdb_functions()"
        ours = query(ubik_duck.connect(), f"{listing} WHERE NOT internal")
        ours += [(name.lower(),) for name, _ in shims.chains()]  # a hidden database's are not listed
    finally:
        del registry._by_name["null"]
    assert not set(ours) & set(query(duckdb.connect(), listing))
    assert query(con, "SELECT ubik_countIf(x, c), ubik_countIf(x > 99) FROM t") == [(10, 0)]
    assert query(con, "FROM ubik_query('SELECT countIf(x, c) FROM t')") == [(10,)]


FORMS = ["{}({}) FILTER (i > 1)", "{}({})", "{}(DISTINCT {})", "{}({} ORDER BY i)", "{}({}) OVER (ORDER BY i)"]


@pytest.mark.parametrize(("kind", "form"), every(99, [*(("aggregate", form) for form in FORMS), ("%", "{}({})")]))
def test_every_function_binds_as_in_plain_duckdb(con, kind, form):
    def bound(connection, sql):
        try:
            return connection.sql(sql).description
        except duckdb.Error as error:
            return type(error)

    plain = duckdb.connect()
    calls = f"""SELECT DISTINCT function_name, len(parameters) FROM duckdb_functions()
        WHERE function_type LIKE '{kind}' AND function_type IN ('aggregate', 'window', 'scalar', 'macro')"""
    for name, count in query(plain, calls):
        sql = f"""SELECT {form.format(ident(name), ", ".join(["NULL"] * count))} FROM range(4) r(i)"""
        assert bound(con, sql) == bound(plain, sql), sql


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT countif(i > 1) FILTER (i < 3), countIf(DISTINCT i > 1), countif(i > 1 ORDER BY i) FROM r",
        "SELECT countif(i > 5), approx_quantile(i::DOUBLE, 0.5), approx_count_distinct(i) FROM r WHERE i > 9",
        "SELECT countif(i > 1) FILTER (i < 3) OVER (ORDER BY i) FROM r",
        "FROM r PIVOT (countif(i > 1) FOR i IN (1, 2))",
    ],
)
def test_built_in_functions_keep_their_meaning(con, sql):
    sql = f"WITH r(i) AS (FROM range(4)) {sql}"
    assert query(con, sql) == query(duckdb.connect(), sql)


def test_an_exported_database_needs_no_plugin(tmp_path):
    con = ubik_duck.connect()
    con.execute(f"CREATE TABLE t AS SELECT 1 AS x; EXPORT DATABASE '{tmp_path}/all'").fetchall()
    con.execute(f"ATTACH '{tmp_path}/copy.duckdb'; COPY FROM DATABASE memory TO copy; DETACH copy").fetchall()
    assert duckdb.connect().execute(f"IMPORT DATABASE '{tmp_path}/all'; FROM t").fetchall() == [(1,)]
    assert query(duckdb.connect(tmp_path / "copy.duckdb"), "FROM t") == [(1,)]


def test_a_users_aggregate_gets_shims(con):
    ubik_duck.register_aggregate(
        "shim_total",
        update=lambda xs: sum(xs.to_pylist()),
        merge=int.__add__,
        state_type="BIGINT",
        result_type="BIGINT",
    )
    assert query(ubik_duck.load(con), "SELECT shim_total(x), shim_totalIf(x, c) FROM t") == [(190, 90)]


@pytest.mark.slow
def test_load_leaves_a_file_and_a_transaction_alone(source, tmp_path):
    path = str(tmp_path / "mine.duckdb")
    with duckdb.connect(path) as con:
        con.execute("CREATE MACRO sumIf(x, c) AS 42; BEGIN; CREATE TABLE t AS SELECT 1 AS x").fetchall()
        assert query(con, "FROM t") == ubik_duck.sql(con, "SELECT maxIf(x, true) FROM t").fetchall() == [(1,)]
        assert query(ubik_duck.load(ubik_duck.load(con)), "SELECT sumIf(1, 1)") == [(42,)]
        con.execute("COMMIT").fetchall()
        assert len(query(ubik_duck.load(con.cursor()), f"FROM {call(TOTALS, source)}")) == 2
    with duckdb.connect(path, read_only=True) as con:
        assert query(con, "SELECT function_name FROM duckdb_functions() WHERE NOT internal") == [("sumIf",)]
        assert query(con, "SHOW TABLES") == [("t",)]
        assert len(query(ubik_duck.load(con), f"FROM {call(TOTALS, source)}")) == 2


@pytest.mark.long
def test_queries_leave_nothing_behind(con, source):
    def held():
        gc.collect()
        time.sleep(0.1)
        streams = sum(isinstance(item, JobSpec) for item in gc.get_objects())
        return (
            query(con, "SELECT count(*) FROM duckdb_databases()"),
            threading.active_count(),
            len(os.listdir("/dev/fd")),
            streams,
        )

    def work(times):
        for _ in range(times):
            con.execute(f"FROM {call(TOTALS, source)}").fetchall()
            con.execute(f"FROM {call('FROM e', source, follow=True)} LIMIT 1").fetchall()
            con.execute(f"DESCRIBE FROM {call(TOTALS, source)}").fetchall()
        return held()

    assert work(2) >= work(10)
