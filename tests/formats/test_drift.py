"""What a source holds may change. The job follows it, or stops and says what to choose."""

import json
import re
from datetime import datetime

import pyarrow as pa
import pytest
from pyarrow import parquet
from support import append, every, oracle, query, read_ndjson, refusal, run_rows

import ubik_duck

pytestmark = pytest.mark.filterwarnings("ignore:The column")
TIMES = [
    datetime(2026, 5, 1),
    datetime(1960, 1, 1),
    datetime(1972, 3, 4, 5, 6, 7),
    datetime(1970, 1, 1),
    datetime(2001, 1, 1),
]


def epochs(times, scale):
    return [round((time - datetime(1970, 1, 1)).total_seconds()) * scale for time in times]


def write(path, rows):
    table = pa.Table.from_pylist(rows)
    if path.suffix == ".parquet":
        parquet.write_table(table, path)
    else:
        oracle().from_arrow(table).query("t", f"COPY t TO '{path}'")
    return path


@pytest.mark.parametrize(
    ("kind", "scale"), every(3, [("ndjson", 1), ("ndjson", 10**3), ("csv", 10**6), ("parquet", 10**3), ("csv", 10**9)])
)
def test_an_epochs_unit_belongs_to_its_column(tmp_path, kind, scale):
    times = TIMES + [datetime(9999, 12, 31, 23, 59, 59)] * (scale < 10**9)
    source = write(tmp_path / f"e.{kind}", [{"t": number} for number in epochs(times, scale)])
    assert run_rows("FROM e", source, schema="t TIMESTAMP", batch_rows=2) == [(time,) for time in times]


def test_so_does_a_nested_ones():
    rows = [{"o": {"s": s, "ms": [ms]}} for s, ms in zip(epochs(TIMES, 1), epochs(TIMES, 1000), strict=True)]
    assert run_rows("SELECT o.s, o.ms[1] FROM e", rows, schema="o STRUCT(s TIMESTAMP, ms TIMESTAMP[])") == [
        (t, t) for t in TIMES
    ]
    assert run_rows("SELECT year(o.s) FROM e", rows) == [(time.year,) for time in TIMES]


def test_the_unit_is_settled_by_the_first_numbers_and_kept(tmp_path):
    job = {"sql": "FROM e", "source": tmp_path / "e.ndjson", "schema": "t TIMESTAMP", "checkpoint": tmp_path / "job"}
    for time, written in zip(TIMES, [str(TIMES[0]), *epochs(TIMES[1:], 1000)], strict=True):
        append(job["source"], [{"t": written}])
        assert run_rows(**job) == [(time,)]
    append(job["source"], [{"t": 1_780_000_000_000_000}])
    refusal("BAD_ROW", run_rows, **job)


def test_a_column_with_two_units_is_not_guessed_at():
    refusal("BAD_ROW", run_rows, "FROM e", [{"t": 1_780_000_000}, {"t": 1_780_000_000_000}], schema="t TIMESTAMP")
    rows = [{"t": 1_780_000_000_000}] * 20 + [{"t": 1_780_000_000}]
    assert "row 21" in refusal("BAD_ROW", run_rows, "FROM e", rows, schema="t TIMESTAMP").message


@pytest.mark.parametrize(
    ("zone", "hour"),
    every(
        3,
        [
            ("CET", 11),
            ("CEST", 10),
            ("EST", 17),
            ("UTC", 12),
            ("Europe/London", 11),
            ("BST", None),
            ("IST", None),
            ("PST", None),
            ("XYZ", None),
        ],
    ),
)
@pytest.mark.parametrize("kind", ["TIMESTAMP", "TIMESTAMPTZ"])
def test_a_zones_abbreviation_is_read_only_if_it_has_one_offset(zone, hour, kind):
    job = {"sql": "SELECT hour(ts) FROM e", "source": [{"ts": f"2026-07-01 12:00:00 {zone}"}], "schema": f"ts {kind}"}
    assert run_rows(**job) == [(hour,)] if hour else zone in refusal("BAD_ROW", run_rows, **job).message


@pytest.mark.parametrize(
    ("sql", "rows"),
    every(
        5,
        [
            ("SELECT sum(o.p.v) FROM {}", [{"p": {"v": 2, "x": None}}, {"p": {"v": 2.5, "x": [1]}, "new": 1}]),
            ("SELECT sum(o.v) FROM {}", [{"v": 2, "ref": 1}, {"v": 3, "ref": "x"}, {"v": 0.5, "ref": {"a": 1}}]),
            ("SELECT sum(o[1].v) FROM {}", [[{"v": 2}], [{"v": 3, "w": 1}], [{"v": 0.5}]]),
            ("SELECT max(o.p.v) FROM {}", [None, {"p": None}, {"p": {"v": 9}}, {"p": {"v": 10, "w": "x"}}]),
            ("SELECT max(o) FROM {}", [{"a": 1}, {"a": 2, "b": 5}]),
        ],
    ),
)
def test_nested_fields_change_as_columns_do(tmp_path, sql, rows):
    for row in rows:
        source = append(tmp_path / "e.ndjson", [{"o": row}])
        got = run_rows(sql.format("e"), source, checkpoint=tmp_path / "job")
    assert got == query(oracle(), sql.format(f"'{source}'"))


def test_an_unread_field_of_parquet_may_change_too(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for number, ref in enumerate([1, "x"]):
        write(folder / f"{number}.parquet", [{"o": {"v": 2, "ref": ref}}])
        got = run_rows("SELECT sum(o.v) FROM e", folder, checkpoint=tmp_path / "job")
    assert got == [(4,)]


def test_evolve_refuses_a_field_that_kept_rows_lack(tmp_path):
    streams = {name: append(tmp_path / f"{name}.ndjson", [{"k": 1, "o": {"v": 1, "w": 2}}]) for name in "ab"}
    job = {"source": None, "streams": streams, "checkpoint": tmp_path / "job", "emit": "changes"}
    assert run_rows("SELECT a.o.v FROM a JOIN b USING (k)", **job) == [("insert", 1)]
    error = refusal(
        "CHECKPOINT_JOB_MISMATCH", run_rows, "SELECT a.o.v, a.o.w FROM a JOIN b USING (k)", evolve=True, **job
    )
    assert "o.w" in error.message


@pytest.mark.parametrize("kind", every(3, ["ndjson", "csv", "parquet"]))
def test_a_star_stops_at_a_new_column_until_the_job_evolves(tmp_path, kind):
    (folder := tmp_path / "in").mkdir()
    job = {"checkpoint": tmp_path / "job", "to": f"duckdb://{tmp_path}/out.duckdb/t"}
    write(folder / f"1.{kind}", [{"a": 1}])
    ubik_duck.stream("FROM e", folder, **job).run()
    write(folder / f"2.{kind}", [{"a": 2, "coupon": 5}])
    with pytest.raises(ubik_duck.UbikError, match=r"(?s)coupon.*--evolve"):
        ubik_duck.stream("FROM e", folder, **job).run()
    for _ in range(2):
        ubik_duck.stream("FROM e", folder, evolve=True, **job).run()
    con = oracle().execute(f"ATTACH '{tmp_path}/out.duckdb' AS out")
    assert query(con, "FROM out.t") == [(1, None), (2, 5)]


def test_a_star_may_go_on_without_the_new_column(tmp_path):
    job = {
        "source": append(tmp_path / "e.ndjson", [{"a": 1}]),
        "checkpoint": tmp_path / "job",
        "to": tmp_path / "out.ndjson",
    }
    ubik_duck.stream("FROM e", **job).run()
    append(job["source"], [{"a": 2, "none": None}, {"a": 3, "coupon": 5}])
    assert "coupon" in refusal("SOURCE_CHANGED", ubik_duck.stream("FROM e", on_error="skip", **job).run).message
    ubik_duck.stream("SELECT a FROM e", evolve=True, **job).run()
    assert read_ndjson(job["to"]) == [{"a": 1}, {"a": 2}, {"a": 3}]


def test_a_star_starts_over_for_a_column_that_the_samples_missed(tmp_path):
    for number in range(300):
        (tmp_path / f"{number:03}.csv").write_text("a,b\n1,2\n" if number == 298 else "a\n1\n")
    assert run_rows("FROM e", tmp_path) == [(1, None)] * 298 + [(1, 2), (1, None)]


def test_a_later_header_may_lack_a_column_only_if_the_user_says_so(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name, text in {"1.csv": "k,amt\na,2\n", "2.csv": "k,amt,more\na,3,1\n", "3.csv": "k,amount\na,4\n"}.items():
        (folder / name).write_text(text)
    job = {"sql": "SELECT sum(amt), sum(more) FROM e", "source": folder, "checkpoint": tmp_path / "job"}
    assert "3.csv, line 2: the header (k, amount) lacks the column amt" in refusal("BAD_ROW", run_rows, **job).message
    assert run_rows(**job, csv={"union_by_name": True}) == [(5, 1)]


@pytest.mark.parametrize("wrap", every(2, [lambda id: id, lambda id: {"id": id}]))
def test_integers_that_the_state_holds_are_never_rounded(tmp_path, wrap):
    ids = [1] * 30_000 + [2**53, 2**53 + 1] + [1] * 30_001
    source = append(tmp_path / "e.ndjson", ({"o": wrap(id), "pad": "x" * 20} for id in ids))
    job = {
        "sql": f"SELECT {'o' if wrap(1) == 1 else 'o.id'} AS k, count(*) FROM e GROUP BY k",
        "checkpoint": tmp_path / "job",
    }
    assert len(run_rows(source=source, **job)) == 3
    append(source, [{"o": wrap(0.5)}, {"o": wrap(2**53 + 1)}])
    advised = re.search("schema='(.*?)'", refusal("BAD_ROW", run_rows, source=source, **job).hint)[1]
    refusal(
        "CHECKPOINT_JOB_MISMATCH", run_rows, source=source, schema=advised.replace("DECIMAL(38,9)", "DOUBLE"), **job
    )
    assert run_rows(source=source, schema=advised, **job) == [(0.5, 1), (2**53 + 1, 2)]


@pytest.mark.parametrize("kind", every(3, ["ndjson", "csv", "parquet"]))
def test_hive_folders_give_the_columns_that_duckdb_finds(tmp_path, kind):
    for number, folder in enumerate(["day=2026-01-01/n=1/city=a%2Fb", "day=2026-01-02/n=NULL/city=007"]):
        (tmp_path / folder).mkdir(parents=True)
        write(tmp_path / folder / f"a.{kind}", [{"id": number, "v": "x"}])
    sql = "SELECT id, day, n, city FROM {} ORDER BY id"
    assert run_rows(sql.format("e"), tmp_path) == query(oracle(), sql.format(f"'{tmp_path}/**/*.{kind}'"))


def test_a_record_keeps_its_own_value_for_a_folders_column(tmp_path):
    (tmp_path / "k=folder").mkdir()
    (tmp_path / "k=folder/a.ndjson").write_text(json.dumps({"k": "own"}) + '\n{}\n{"K": "too"}\n{"k": null}\n')
    assert run_rows("SELECT k FROM e", tmp_path) == [("own",), ("folder",), ("too",), (None,)]
