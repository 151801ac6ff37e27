"""Results reach their reader whole, or wait for it."""

import json
import os
import resource
import subprocess
import sys
import warnings

import duckdb
import pyarrow as pa
import pytest
from support import UBIK, append, every, oracle, query, refusal, run_rows, ubik

import ubik_duck

UNBUFFERED = os.environ | {"PYTHONUNBUFFERED": "1"}
HOLD = "import duckdb, sys; con = duckdb.connect(sys.argv[1]); print(flush=True); sys.stdin.read()"


@pytest.fixture
def many(tmp_path):
    source = append(tmp_path / "e.ndjson", [{"id": number} for number in range(50_000)])
    return ["--from", source, "SELECT id, repeat('x', 200) FROM e", "--checkpoint", str(tmp_path / "job.duckdb")]


@pytest.mark.slow
def test_a_reader_that_leaves_early_loses_nothing(many):
    with subprocess.Popen([*UBIK, *many], stdout=subprocess.PIPE, env=UNBUFFERED) as process:
        process.stdout.readline()
        process.stdout.close()
    assert len(ubik(*many).stdout.splitlines()) == 50_000


@pytest.mark.slow
def test_a_short_write_to_stdout_is_an_error(many, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    with open(tmp_path / "out", "w") as out:
        done = subprocess.run([*UBIK, *many[:3]], stdout=out, stderr=subprocess.PIPE, env=UNBUFFERED, preexec_fn=limit)
    assert (done.returncode, json.loads(done.stderr)["error"]["code"]) == (1, "SINK_ERROR")


@pytest.mark.parametrize("take", ["run", "arrow"])
@pytest.mark.parametrize(
    ("sql", "rows"), [("SELECT k, sum(v) FROM e GROUP BY k", [("a", 3)]), ("SELECT sum(v) FROM e", [(3,)])]
)
def test_a_table_has_one_row_for_a_group_however_results_are_taken(tmp_path, take, sql, rows):
    to = f"duckdb://{tmp_path}/out.duckdb/out"
    source = append(tmp_path / "e.ndjson", [{"k": "a", "v": 1}] * 3)
    getattr(ubik_duck.stream(sql, source, emit="updates", batch_rows=1, to=to), take)()
    with duckdb.connect(tmp_path / "out.duckdb") as con:
        assert query(con, "FROM out") == rows


def test_a_group_of_several_rows_keeps_them_all_in_a_table(tmp_path):
    source = append(tmp_path / "e.ndjson", [{"k": "a", "v": v} for v in (1, 2, 3)])
    sql, to = "SELECT k, unnest([min(v), max(v)]) FROM e GROUP BY k", f"duckdb://{tmp_path}/out.duckdb/out"
    ubik_duck.stream(sql, source, emit="updates", batch_rows=1, to=to).arrow()
    with duckdb.connect(tmp_path / "out.duckdb") as con:
        assert query(con, "FROM out") == [("a", 1), ("a", 3)]


def test_a_table_casts_in_utc_whatever_the_machines_zone(tmp_path):
    with duckdb.connect(tmp_path / "out.duckdb") as con:
        con.execute("CREATE TABLE out (ts TIMESTAMPTZ)").fetchall()
    source = append(tmp_path / "e.ndjson", [{"ts": "2026-01-01 12:00:00"}])
    to = f"duckdb://{tmp_path}/out.duckdb/out"
    ubik("--from", source, "FROM e", "--to", to, env=os.environ | {"TZ": "America/New_York"}, check=True)
    with duckdb.connect(tmp_path / "out.duckdb") as con:
        assert query(con, "SELECT epoch(ts) % 86400 / 3600 FROM out") == [(12,)]


@pytest.mark.long
def test_a_followed_job_outlasts_a_reader_that_holds_its_table(tmp_path, monkeypatch):
    monkeypatch.setattr("ubik_duck.connectors.sink.Sink.patience", 0.1)
    source, out = append(tmp_path / "e.ndjson", [{"k": "a"}]), tmp_path / "out.duckdb"
    job = {"checkpoint": tmp_path / "job.duckdb", "to": f"duckdb://{out}/out"}
    sql = "SELECT k, count(*) FROM e GROUP BY k"
    with ubik_duck.stream(sql, source, follow=True, **job) as stream, warnings.catch_warnings(record=True) as heard:
        steps = stream._live()
        next(filter(None, steps))
        with subprocess.Popen(
            [sys.executable, "-c", HOLD, out], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as holder:
            holder.stdout.readline()
            for rows_in in (2, 3, 4):
                append(source, [{"k": "a"}])
                while stream.stats.rows_in < rows_in or not heard:
                    assert next(steps) is None
        assert ["is locked" in str(warning.message) for warning in heard] == [True]
        for _ in range(2):
            next(filter(None, steps))
    with duckdb.connect(out, read_only=True) as con:
        assert query(con, "FROM out") == [("a", 4)]
        assert "is locked" in refusal("SINK_ERROR", ubik_duck.stream(sql, source, **job).run).message


@pytest.mark.parametrize("role", ["checkpoint", "attached sink"])
def test_a_refused_job_leaves_the_users_connection_its_lock(tmp_path, role, monkeypatch):
    monkeypatch.setattr("ubik_duck.connectors.sink.Sink.patience", 0.1)
    source, path = append(tmp_path / "e.ndjson", [{"id": 1}]), tmp_path / "job.duckdb"
    run_rows("FROM e", source, checkpoint=path)
    with duckdb.connect() as con:
        con.execute(f"ATTACH '{path}'").fetchall()
        if role == "checkpoint":
            refusal("STATE_LOCKED", run_rows, "FROM e", source, checkpoint=path)
        else:
            refusal("SINK_ERROR", run_rows, "FROM e", source, to=f"duckdb://{path}/out")
        other = subprocess.run([sys.executable, "-c", HOLD, path], input="", capture_output=True, text=True)
        assert "Could not set lock" in other.stderr


def every_type():
    """An expression over `e` for each of DuckDB's types, which gives its least and greatest value and NULL."""
    con = oracle()
    rows = con.sql("SELECT * EXCLUDE (large_enum), {span: interval, bits: [bit]} AS inside FROM test_all_types()")
    texts = rows.select("COLUMNS(*)::VARCHAR").fetchall()
    for number, (name, kind) in enumerate(zip(rows.columns, rows.types, strict=True)):
        if name != "union":
            yield name, str(kind), f"{name}_text::{kind}", [row[number] for row in texts]
    yield "union", "UNION(n BIGINT)", "union_value(n := union_text::BIGINT)", ["1", "2", "3"]
    yield "variant", "VARIANT", "variant_text::BIGINT::VARIANT", ["1", "2", None]


@pytest.mark.parametrize(
    "sink", every(4, ["{}/out.ndjson", "{}/out.csv", "parquet://{}/out", "duckdb://{}/out.duckdb/out"])
)
def test_every_type_arrives_whole_or_is_refused_at_plan_time(tmp_path, sink):
    types = {name: rest for name, *rest in every_type()}
    source, to = pa.table({f"{name}_text": texts for name, (_, _, texts) in types.items()}), sink.format(tmp_path)
    if sink.startswith("parquet"):
        for name in ("union", "variant", "empty_struct"):
            error = refusal(
                "NOT_SUPPORTED", ubik_duck.stream, f"SELECT {types.pop(name)[1]} AS c FROM e", source, to=to
            )
            assert "to_json(c)" in error.hint
        huge = ubik_duck.stream(f"SELECT {types.pop('hugeint')[1]} AS c FROM e", source, to=to)
        assert "39 digits" in refusal("BAD_ROW", huge.run).message
    sql = "SELECT " + ", ".join(f'{value} AS "{name}"' for name, (_, value, _) in types.items()) + " FROM e"
    ubik_duck.stream(sql, source, to=to, checkpoint=tmp_path / "job.duckdb").run()
    con = oracle()
    con.register("e", source)
    con.execute(f"ATTACH '{tmp_path}/out.duckdb' AS sink").fetchall()
    if to.endswith("ndjson"):
        rows = [json.loads(line, parse_int=str, parse_float=str) for line in (tmp_path / "out.ndjson").open()]
    for name, (kind, value, _) in types.items():
        if to.endswith("ndjson"):
            texts = [row[name] if isinstance(row[name], str | None) else json.dumps(row[name]) for row in rows]
            con.register("written", pa.table({"c": pa.array(texts, pa.string())}))
            nested = f"c::JSON::{kind.replace('BIT[]', 'VARCHAR[]')}"
            stored = f"SELECT {'c' if isinstance(rows[1][name], str) else nested} AS c FROM written"
        elif to.endswith("csv"):
            stored = f"""SELECT "{name}" AS c FROM read_csv('{to}', all_varchar := true, allow_quoted_nulls := false)"""
        else:
            table = f"'{tmp_path}/out/*.parquet'" if to.startswith("parquet") else "sink.out"
            stored = f'SELECT "{name}" AS c FROM {table}'
        is_text = name == "union" and to.endswith("csv")  # DuckDB spells a union as its member
        got = query(con, f"SELECT c::{'VARCHAR' if is_text else kind}::VARCHAR FROM ({stored})")
        assert got == query(con, f"SELECT ({value})::VARCHAR FROM e"), name
