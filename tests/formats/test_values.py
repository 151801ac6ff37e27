"""Values as logs and exports write them, and the types that they get."""

import contextlib
import json
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from support import append, every, oracle, query, read_ndjson, refusal, run_rows

import ubik_duck
from ubik_duck.duck import results
from ubik_duck.duck.engine import fetch, scratch
from ubik_duck.formats.decoder import Decoder
from ubik_duck.formats.payloads import LINE, JsonText
from ubik_duck.schema.fields import MAX_COLUMNS, Field, ReadSchema

ALL = "SELECT * FROM e"


@pytest.fixture
def ndjson(tmp_path):
    return lambda *rows: append(tmp_path / "e.ndjson", rows)


@pytest.fixture
def csv(tmp_path):
    return lambda *lines: append(tmp_path / "e.csv", lines)


def rows(sql, source, **options):
    return ubik_duck.stream(sql, source, **options).rows()


def test_keys_that_differ_in_case_are_named_as_in_duckdb(ndjson):
    path = ndjson({"e": "a", "E": 1, "E_1": 2.5, "ab": 1, "aB": [2], "AB": 3}, {"E": 2}, {"e": "b", "aB": None})
    assert rows(ALL, path) == oracle().sql(f"FROM '{path}'").to_arrow_table().to_pylist()


@pytest.mark.parametrize("count", [2, 1500])
@pytest.mark.parametrize(("selected", "each"), every(3, [("sum(E_1)", 7), ("count(e)", 1), ("sum(E_1) + count(e)", 8)]))
def test_keys_that_differ_in_case_stay_apart_in_a_later_run(ndjson, tmp_path, count, selected, each):
    sql, job = f"SELECT {selected} AS n FROM x", tmp_path / "job.duckdb"
    ubik_duck.stream(sql, ndjson({"e": "a", "E": 7}), checkpoint=job, flush=False).run()
    path = ndjson(*[{"E": 7}, {"e": "b"}] * count)
    assert rows(sql, path, checkpoint=job) == [{"n": each * (count + 1)}]


def test_nested_keys_that_differ_in_case_are_never_merged(ndjson):
    path = ndjson({"d": {"p": 2, "P": 9, "n": 5, "s": "x"}})
    assert rows("SELECT d.p::INT AS a, d.P::INT AS b FROM e", path) == [{"a": 2, "b": 9}]
    assert rows("SELECT d ->> 'P' AS b FROM e", path) == [{"b": "9"}]
    assert rows("SELECT sum(d.n) AS n FROM e WHERE d.s = 'x'", path) == [{"n": 5}]
    refusal("BIND_ERROR", rows, "SELECT sum(d.P) FROM e", path)


def test_int96_and_half_precision_are_read_as_in_duckdb(tmp_path):
    halves = pa.array(np.array([1.5, -0.25], "f2"))
    table = pa.table(
        {
            "t": [datetime(9999, 12, 31, 23, 59, 59, 999999), datetime(1, 1, 1)],
            "h": halves,
            "nested": pa.StructArray.from_arrays([pa.ListArray.from_arrays([0, 2, 2], halves)], ["l"]),
            "m": pa.MapArray.from_arrays([0, 1, 2], ["a", "b"], halves),
        }
    )
    parquet.write_table(table, path := tmp_path / "e.parquet", use_deprecated_int96_timestamps=True)
    assert run_rows(ALL, path) == query(oracle(), f"FROM '{path}'")


TIMES = {
    "2026-01-01t12:00:00.5z": "2026-01-01 12:00:00.5+00",
    "2026-01-01t12:00:00": "2026-01-01 12:00:00",
    "2016-12-31T23:59:60Z": "2016-12-31 23:59:59.999999+00",
    "2017-01-01 05:29:60.25+05:30": "2016-12-31 23:59:59.999999+00",
    "20260101T120000+0100": "2026-01-01 11:00:00+00",
    "20260101T120000,25": "2026-01-01 12:00:00.25",
    "20260101T1230Z": "2026-01-01 12:30:00+00",
    "2026-01-01T12Z": "2026-01-01 12:00:00+00",
    "2026-01-01 12": "2026-01-01 12:00:00",
    "20260101 1230": "20260101 1230",
}


def test_iso_times(ndjson):
    path = ndjson({f"c{i}": text for i, text in enumerate(TIMES)})
    got = ubik_duck.stream(ALL, path).relation(oracle()).project("COLUMNS(*)::VARCHAR").fetchall()[0]
    assert list(got) == list(TIMES.values())


def test_version_numbers_are_dates_only_if_the_query_needs_dates(csv):
    path = csv("v,d", "2025.1.2,2025.01.02", "2025.10.13,2025.10.13")
    assert rows(ALL, path)[0] == {"v": "2025.1.2", "d": date(2025, 1, 2)}
    assert rows("SELECT month(v) AS m FROM e", path) == [{"m": 1}, {"m": 10}]


def test_the_advice_for_an_abbreviated_zone_gives_the_right_time(ndjson):
    path, sql = (
        ndjson({"ts": "2026-07-01 12:00:00 CEST"}),
        "SELECT hour(window_start) AS h FROM e GROUP BY TUMBLE({}, INTERVAL 1 HOUR)",
    )
    with pytest.raises(ubik_duck.UbikError) as caught:
        rows(sql.format("ts"), path)
    assert "AS TIMESTAMP)" not in str(caught.value)
    assert rows(sql.format(caught.value.message.split("as in ")[-1].rstrip(".").replace("hh:mm", "02:00")), path) == [
        {"h": 10}
    ]


@pytest.mark.parametrize(
    ("settings", "lines"),
    every(
        4,
        [
            ({"dateformat": "%m/%d/%Y"}, ["01/02/2026;x", ";y"]),
            ({"dateformat": "%m.%d.%Y"}, ["01.02.2026;1"]),
            ({"dateformat": "%Y-%d-%m"}, ["2026-01-02;1"]),
            ({"dateformat": "%d/%m/%y", "timestampformat": "%d/%m/%Y %Hh%M"}, ["01/02/26;01/02/2026 13h05"]),
            ({"dateformat": "%d/%m/%Y"}, ["01/02/2026;1", "01/13/2026;2"]),
            ({"decimal_separator": ","}, ["1,234;1.5", "2;2.5"]),
            ({"decimal_separator": "."}, ["1.234;1,5"]),
        ],
    ),
)
def test_csv_settings_give_what_read_csv_gives(csv, settings, lines):
    path = csv("a;b", *lines)
    assert run_rows(ALL, path, csv=settings) == query(
        oracle(), f"FROM read_csv('{path}', delim=';', {', '.join(f'{k}={v!r}' for k, v in settings.items())})"
    )


def test_a_decimal_comma_holds_where_commas_delimit(csv):
    assert run_rows(ALL, csv("a,b", '"1,5",1.234', "1.000,7"), csv={"decimal_separator": ","}) == [
        (1.5, 1234),
        (1000, 7),
    ]


@pytest.mark.parametrize("schema", every(2, [None, "t TIMESTAMPTZ"]))
def test_a_format_is_kept_in_the_checkpoint_and_is_strict(csv, tmp_path, schema):
    job = {"checkpoint": tmp_path / "job.duckdb", "schema": schema}
    sql = "SELECT month(t) AS m, hour(t) AS h FROM e"
    assert run_rows(sql, csv("t,n", "01.02.2026 12 +01,1"), csv={"timestampformat": "%m.%d.%Y %H %z"}, **job) == [
        (1, 11)
    ]
    assert run_rows(sql, csv("03.04.2026 12 +02,1"), **job) == [(3, 10)]
    refusal("BAD_ROW", run_rows, sql, csv("13.04.2026,1"), **job)


def test_a_bad_format_is_refused(csv):
    assert "dateformat" in refusal("USAGE", rows, ALL, csv("a,b", "1,2"), csv={"dateformat": "%Q"}).message


@pytest.mark.parametrize(
    ("selected", "setting"),
    [("year(d)", "dateformat"), ("year(t)", "timestampformat"), ("sum(n)", "decimal_separator")],
)
def test_ambiguous_text_names_its_setting(csv, selected, setting):
    path = csv("d,t,n", '01/02/2026,01/02/2026 10:00,"1,234"')
    assert setting in refusal("BIND_ERROR", rows, f"SELECT {selected} FROM e", path).message


def test_a_followed_job_widens_after_it_has_delivered(ndjson):
    path = ndjson({"k": "a", "v": 10})
    with contextlib.closing(ubik_duck.stream("SELECT k, sum(v) AS s FROM e GROUP BY k", path, follow=True)) as live:
        assert next(live)["s"].to_pylist() == [10]
        ndjson({"k": "a", "v": 10.5})
        with pytest.warns(UserWarning, match="v was BIGINT and is now DOUBLE"):
            assert next(live)["s"].to_pylist() == [20.5]


@pytest.mark.slow
def test_sinks_follow_a_widened_column(ndjson, tmp_path):
    sinks = [tmp_path / "out.ndjson", f"duckdb://{tmp_path}/out.duckdb/t"]
    for value, expectation in [(10, contextlib.nullcontext()), (10.5, pytest.warns(UserWarning, match="DOUBLE"))]:
        path = ndjson({"v": value})
        with expectation:
            for number, sink in enumerate(sinks):
                ubik_duck.stream(ALL, path, to=sink, checkpoint=tmp_path / f"{number}.duckdb").run()
    assert read_ndjson(sinks[0]) == [{"v": 10}, {"v": 10.5}]
    con = oracle()
    con.execute(f"ATTACH '{tmp_path}/out.duckdb' AS out")
    assert query(con, "FROM out.t") == [(10,), (10.5,)]


@pytest.mark.parametrize(
    ("selected", "first", "options"),
    every(
        3,
        [
            ("v // 4", 10, {}),
            ("v::VARCHAR", 10, {}),
            ("v", 2**53 + 1, {}),
            ("v", 10, {"schema": "v BIGINT"}),
            ("v", 10, {"to": "parquet://out"}),
        ],
    ),
)
def test_widening_never_changes_what_was_delivered(ndjson, tmp_path, monkeypatch, selected, first, options):
    monkeypatch.chdir(tmp_path)
    sql, options = f"SELECT {selected} AS v FROM e", {"to": "out.csv", "checkpoint": "job.duckdb", **options}
    ubik_duck.stream(sql, ndjson({"v": first}), **options).run()
    refusal("BAD_ROW", ubik_duck.stream(sql, ndjson({"v": 10.5}), **options).run)


@pytest.mark.slow
def test_too_many_keys_are_refused(ndjson):
    path = ndjson({f"k{i}": i for i in range(100_000)})
    assert f"{MAX_COLUMNS:,}" in refusal("LIMIT_EXCEEDED", rows, "SELECT k1 FROM e", path).message


def test_many_columns_of_one_type_keep_their_values_and_their_faults():
    kinds = [("BIGINT", lambda i: i), ("BIGINT[]", lambda i: [i]), ("DATE", lambda i: date(2000 + i, 1, 1))]
    schema = {f"c{i}": Field(kinds[i % 3][0]) for i in range(120)}
    good = {f"c{i}": kinds[i % 3][1](i) for i in range(120)}
    records = [good, good | {"c50": "x", "c60": 1.5}, good | {"c7": [0.5]}, [], good | {"c9": None}]
    decoded = Decoder(scratch(), ReadSchema(schema)).decode(
        JsonText("\n".join(json.dumps(r, default=str) for r in records).encode())
    )
    assert decoded.table.drop_columns([LINE]).to_pylist() == [records[0], records[4]]
    assert decoded.misfits == {"c50": [1], "c7": [2]}


def test_results_that_skip_the_conversion_have_duckdbs_own_arrow_types():
    for kind, arrow in results._PLAIN_ARROW.items():
        assert fetch(scratch(lossless=False), f"SELECT NULL::{kind}").schema.types == [arrow]
