"""Files as people save them give the same result as clean ones."""

import datetime
import gzip
import json
import random

import pyarrow as pa
import pytest
from pyarrow import parquet
from support import append, every, refusal, run_rows, ubik

import ubik_duck
from ubik_duck.formats import text

SQL = "SELECT city, sum(amount) AS total, max(ts) AS latest FROM t GROUP BY city"
ROWS = [
    ("2026-01-13 10:00:00", "Zürich", 1234.5),
    ("2026-01-14 11:30:00", "Oslo", 2),
    ("2026-02-01 09:00:00", "Zürich", 0.25),
]
EXPECTED = [
    ("Oslo", 2.0, datetime.datetime(2026, 1, 14, 11, 30)),
    ("Zürich", 1234.75, datetime.datetime(2026, 2, 1, 9)),
]
OBJECTS = [dict(zip(("ts", "city", "amount"), row, strict=True)) for row in ROWS]
NDJSON = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
CSV = "ts,city,amount\n" + "".join(",".join(map(str, row)) + "\n" for row in ROWS)


def respelled(form):
    return "ts,city,amount\n" + "".join(
        f'"{datetime.datetime.fromisoformat(ts):{form}}",{city},{amount}\n' for ts, city, amount in ROWS
    )


TEXTS = {
    "a.ndjson": NDJSON,
    "blank lines.jsonl": "\n  \n" + NDJSON.replace("\n", "\n\t\n"),
    "other case.ndjson": NDJSON.replace('"amount": 2', '"AMOUNT": 2').replace('"ts"', '"Ts"'),
    "quoted number.ndjson": NDJSON.replace(": 2}", ': "2"}'),
    "lines.json": NDJSON,
    "array.json": json.dumps(OBJECTS),
    "array a line.json": "[\n" + ",\n".join(map(json.dumps, OBJECTS)) + "\n]\n",
    "pretty array.txt": json.dumps(OBJECTS, indent=2),
    "pretty objects.json": "\n".join(json.dumps(row | {"note": '}\\"{ \\'}, indent=1) for row in OBJECTS),
    "a.csv": CSV,
    "100% 'é' [1]": CSV,
    "a.tsv": CSV.replace(",", "\t"),
    "spaces.csv": CSV.replace(",", ", ").replace("Oslo", '"Oslo"'),
    "pipes.csv": CSV.replace(",", "|"),
    "semicolons.csv": CSV.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "excel.csv": "sep=;\n" + CSV.replace(",", ";"),
    "title.csv": "Sales, by city\n\n" + CSV.upper().splitlines()[0] + "\n" + CSV.split("\n", 1)[1],
    "padded title.csv": "Sales,,\n,,\n" + CSV + ",,\n",
    "quoted.csv": CSV.replace("amount", 'amount,"a ""b"""')
    .replace("5\n", '5,"x,\n""y"""\n')
    .replace("2\n", '2,5" nail\n'),
    "thousands.csv": CSV.replace("1234.5", '"1,234.50"'),
    "missing.csv": CSV + "NA,Oslo,NA\n,Oslo,\n",
    "iso.csv": respelled("%Y-%m-%dT%H:%M:%S.000"),
    "day first.csv": respelled("%d/%m/%Y %H:%M"),
    "month first.csv": respelled("%m/%d/%Y %I:%M:%S %p"),
    "dots.csv": respelled("%d.%m.%Y %H:%M:%S"),
    "slashes.csv": respelled("%Y/%m/%d %H:%M"),
    "names.csv": respelled("%b %d, %Y %H:%M:%S"),
}
ENCODINGS = {
    "plain": str.encode,
    "bom crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "returns": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize(
    ("name", "encoding"),
    every(
        4,
        [(name, "plain") for name in TEXTS]
        + [
            (name, encoding)
            for name in ("a.ndjson", "pretty array.txt", "title.csv")
            for encoding in list(ENCODINGS)[1:]
        ],
    ),
)
def test_a_variant_gives_the_clean_result(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(ENCODINGS[encoding](TEXTS[name]))
    assert run_rows(SQL, f"file://{tmp_path / name}") == EXPECTED


@pytest.mark.parametrize("kind", every(3, ["ndjson", "json", "csv"]))
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in (1, 2, 3))])
def test_where_a_chunk_is_cut_never_changes_the_rows(tmp_path, monkeypatch, kind, seed):
    rng = random.Random(seed)
    rows = [(i, "x" + "".join(rng.choices('a,"\n\\{}[]é \r', k=rng.randrange(12)))) for i in range(25)]
    objects = [{"i": i, "s": s} for i, s in rows]
    content = {
        "ndjson": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in objects),
        "json": json.dumps(objects, indent=rng.choice([None, 1]), ensure_ascii=False),
        "csv": "i,s\n" + "".join(f'{i},"{s.replace(chr(34), chr(34) * 2)}"\n' for i, s in rows),
    }[kind].encode()
    monkeypatch.setattr(text, "CHUNK_BYTES", rng.randrange(5, 120))
    path, got = tmp_path / f"t.{kind}", []
    for end in [*sorted(rng.sample(range(150, len(content)), 2)), len(content)]:
        path.write_bytes(content[:end])
        got += run_rows(
            "SELECT i, s FROM t",
            path,
            checkpoint=tmp_path / "job.duckdb",
            flush=end == len(content),
            batch_rows=rng.choice([None, 2]),
        )
    assert got == rows


@pytest.mark.parametrize("name", every(3, ["t.parquet", "t.csv.gz", "t.utf16"]))
def test_a_file_that_cannot_be_sought_resumes_exactly(tmp_path, name):
    path, lines = tmp_path / name, "v\n" + "".join(f"{v}\n" for v in range(10))
    parquet.write_table(pa.table({"v": range(10)}), path, row_group_size=4)
    if name != "t.parquet":
        path.write_bytes(gzip.compress(lines.encode()) if name.endswith("gz") else lines.encode("utf-16"))
    with ubik_duck.stream("FROM t", path, checkpoint=tmp_path / "job.duckdb", batch_rows=3) as stream:
        batches = iter(stream)
        assert (next(batches)["v"].to_pylist(), next(batches)[0][0].as_py()) == ([0, 1, 2], 3)
    assert run_rows("FROM t", path, checkpoint=tmp_path / "job.duckdb") == [(v,) for v in range(3, 10)]


def test_a_folder_is_read_in_name_order_whatever_its_files_columns(tmp_path):
    (tmp_path / "1.csv").write_text("k,v\na,1.250\n")
    (tmp_path / "2.csv").write_text("V;K\n2,5;b\n")
    (tmp_path / "_SUCCESS").write_text("done")
    parquet.write_table(pa.table({"k": ["c"], "v": [3]}), tmp_path / "3.parquet")
    assert run_rows("SELECT k, v FROM t", tmp_path) == [("a", 1.25), ("b", 2.5), ("c", 3)]
    assert run_rows("SELECT k FROM t", f"{tmp_path}/*.csv") == [("a",), ("b",)]


@pytest.mark.parametrize("content", ["", "\n", "[]", "k,v,ts\n"])
def test_an_empty_file_is_an_empty_stream(tmp_path, content):
    (tmp_path / "t").write_text(content)
    assert run_rows("SELECT count(*) AS n, sum(v) AS s FROM t", tmp_path / "t") == [(0, None)]
    assert run_rows("SELECT k, avg(v) FROM t GROUP BY k, TUMBLE(ts, INTERVAL 1 HOUR)", tmp_path / "t") == []
    assert run_rows("FROM t", tmp_path / "t") == []


@pytest.mark.parametrize(
    ("content", "names", "rows"),
    every(
        4,
        [
            (",name\n0,x\n1,y\n", ["column0", "name"], 2),
            ("k,v\na,1,\nb,2,\n", ["k", "v", "column2"], 2),
            ("a,b,\n1,x\n2,y\n", ["a", "b"], 2),
            ("k,v,,\na,1,,\nb,2,,note\n", ["k", "v", "column2", "column3"], 2),
            ("Sales report, January\nk,v\na,1\n", ["k", "v"], 1),
            ("Sales, by year\nregion,2023,2024\nEU,1,2\n", ["region", "2023", "2024"], 1),
            ("# one\n# two\n# three\nk,v\na,1\nb,2\nc,3\n", ["k", "v"], 3),
            ("name\nSmith; John\nDoe\nRoe\n", ["name"], 3),
            ("v\n1,5\n2,5\n", ["v"], 2),
            ("k, v\na,1\nb,2\n", ["k", "v"], 2),
        ],
    ),
)
def test_no_row_is_taken_for_the_header(tmp_path, content, names, rows):
    (tmp_path / "t.csv").write_text(content)
    table = ubik_duck.stream("FROM t", tmp_path / "t.csv").arrow()
    assert (table.column_names, len(table)) == (names, rows)


@pytest.mark.parametrize(
    ("cells", "greatest"),
    [
        (["+10", "-5", "9"], 10),
        (["0"] * 30_000 + ["100"] * 70_001 + ["9", "09134"] + ["100"] * 40_000, "9"),
        (['"2026-01-01 00:00:00,123"'], datetime.datetime(2026, 1, 1, 0, 0, 0, 123_000)),
        (["2026-01-01", "0000-00-00"], "2026-01-01"),
    ],
    ids=["signs", "a late code", "a comma in seconds", "no date"],
)
def test_a_column_gets_the_type_that_keeps_its_values(tmp_path, cells, greatest):
    assert run_rows("SELECT max(v) FROM t", append(tmp_path / "t.csv", ["v", *cells])) == [(greatest,)]


def test_in_an_array_a_bad_element_costs_only_itself_and_a_missing_end_is_noted(tmp_path):
    (tmp_path / "t.json").write_text('[{"v":1},null,{"v":2},')
    with pytest.warns(UserWarning) as warned:
        assert run_rows("FROM t", tmp_path / "t.json", on_error="skip") == [(1,), (2,)]
    assert "unfinished" in str(warned[-1].message)


def test_a_folder_gives_each_data_file_once(tmp_path):
    (tmp_path / "_temporary").mkdir()
    for name in ("job.csv", "README.md", "_temporary/a.csv"):
        (tmp_path / name).write_text("v\n1\n")
    (tmp_path / "latest.csv").symlink_to("job.csv")
    assert run_rows("FROM t", tmp_path, checkpoint=tmp_path / "job") == [(1,)]


def test_na_is_text_among_text(tmp_path):
    (tmp_path / "t.csv").write_text("country,zip,n\nNA,01234,NA\nNO,99999,1\n")
    assert run_rows("FROM t", tmp_path / "t.csv") == [("NA", "01234", None), ("NO", "99999", 1)]


def test_digit_groups_are_read_as_the_files_other_numbers_are(tmp_path):
    for other, expected in (("2,5", 1234), ("2.5", 1.234), ("2", "1.234")):
        (tmp_path / "t.csv").write_text(f"a;b\n1.234;{other}\n")
        assert run_rows("SELECT a FROM t", tmp_path / "t.csv") == [(expected,)]
    assert (
        "decimals or thousands" in refusal("BIND_ERROR", run_rows, "SELECT sum(a) FROM t", tmp_path / "t.csv").message
    )


def test_day_and_month_are_never_guessed(tmp_path):
    (tmp_path / "t.csv").write_text("ts\n01/02/2026 10:00\n")
    assert (
        "strptime"
        in refusal(
            "BIND_ERROR", run_rows, "SELECT count(*) FROM t GROUP BY TUMBLE(ts, INTERVAL 1 DAY)", tmp_path / "t.csv"
        ).message
    )
    refusal("BAD_ROW", run_rows, "FROM t", tmp_path / "t.csv", schema="ts TIMESTAMP")


@pytest.mark.parametrize("scale", [1, 10**3, 10**6, 10**9])
def test_epoch_numbers_are_times_where_a_time_is_needed(scale):
    got = run_rows("SELECT window_start FROM t GROUP BY TUMBLE(ts, INTERVAL 1 SECOND)", [{"ts": 1_767_225_601 * scale}])
    assert got == [(datetime.datetime(2026, 1, 1, 0, 0, 1),)]


@pytest.mark.parametrize(
    ("odd", "sql", "expected"),
    every(
        4,
        [
            ({"v": 0.5}, "SELECT sum(v) FROM t", 59_999.5),
            ({"v": 2**70}, "SELECT sum(v) FROM t", 2**70 + 59_999),
            ({"v": 2**53 + 1}, "SELECT max(v) FROM t", 2**53 + 1),
            ({"v": "7"}, "SELECT sum(v) FROM t", 60_006),
            ({"v": "A7"}, "SELECT count(DISTINCT v) FROM t", 2),
            ({"V": 2}, "SELECT sum(v) FROM t", 60_001),
            ({"late": 3}, "SELECT sum(late) FROM t", 3),
            ({"none": "x"}, "SELECT max(none) FROM t", "x"),
            ({"s": {"a": 0.5}}, "SELECT sum(s.a) FROM t", 59_999.5),
            ({"s": {"b": 4}}, "SELECT sum(s.b) FROM t", 4),
        ],
    ),
)
@pytest.mark.slow
def test_one_odd_value_far_into_a_file_just_works(tmp_path, odd, sql, expected):
    usual = json.dumps({"v": 1, "none": None, "s": {"a": 1}})
    source = append(tmp_path / "t.ndjson", [usual] * 41_234 + [odd] + [usual] * 18_765)
    assert run_rows(sql, source, checkpoint=tmp_path / "job.duckdb", batch_rows=20_000) == [(expected,)]


@pytest.mark.parametrize("value", [1.5, True, "x", [1], {"a": 1}, 2**63])
def test_a_value_that_does_not_fit_is_a_bad_row_in_a_large_chunk_too(tmp_path, value):
    source = append(tmp_path / "t.ndjson", [{"v": 2.0}] * 1500 + [{"v": value}])
    assert (
        "line 1501: column v is BIGINT"
        in refusal("BAD_ROW", run_rows, "SELECT sum(v) FROM t", source, schema={"v": "BIGINT"}).message
    )


@pytest.mark.parametrize("value", [5, {"xs": 1}, {"xs": [1.5]}, {"xs": [[1]]}])
def test_so_is_a_nested_one(value):
    refusal("BAD_ROW", run_rows, "FROM t", [{"s": value}], schema="s STRUCT(xs BIGINT[])")


@pytest.mark.slow
def test_once_results_are_out_the_user_widens_and_keeps_the_checkpoint(tmp_path):
    source = append(tmp_path / "t.ndjson", [{"k": 1, "v": 1}, {"k": 2, "v": 2}])
    job = ("SELECT k, sum(v), median(v), approx_count_distinct(v) FROM t GROUP BY k", source)
    options = {"checkpoint": tmp_path / "job.duckdb", "to": f"duckdb://{tmp_path}/job.duckdb/out"}
    ubik_duck.stream(*job, schema="v BIGINT", **options).run()
    append(source, [{"k": 1, "v": 1.0}, {"k": 1, "v": 0.5}])
    error = refusal("BAD_ROW", ubik_duck.stream(*job, schema="v BIGINT", **options).run)
    assert all(words in str(error) for words in ("line 4", "column v", "'0.5'", "schema='v DOUBLE'"))
    assert ubik_duck.stream(*job, schema="v DOUBLE", **options).rows()[0] == {
        "k": 1,
        "sum(v)": 2.5,
        "median(v)": 1,
        "approx_count_distinct(v)": 2,
    }
    with ubik_duck.connect(tmp_path / "job.duckdb") as con:
        assert con.sql('SELECT "sum(v)" FROM out ORDER BY k').fetchall() == [(2.5,), (2,)]


def test_one_bad_csv_line_costs_that_line_only(tmp_path):
    (tmp_path / "t.csv").write_bytes('k,v\né,1\nb,2,3\n"c,4\nd,5\ne\n"f\n",6\n'.encode() + b"\xff,7\ng,8\n")
    rejects = tmp_path / "rejects.ndjson"
    assert run_rows("SELECT list(v) FROM t", tmp_path / "t.csv", on_error="skip", rejects=rejects) == [([1, 5, 6, 8],)]
    assert [json.loads(line)["position"][-1] for line in rejects.read_text().splitlines()] == ["3", "4", "6", "9"]


@pytest.mark.parametrize(
    "line", ['{"v": "' + "x" * 200_000 + '"}', '{"v": 1, "w": ' + "[" * 501 + "]" * 501 + "}"], ids=["long", "deep"]
)
def test_limits(tmp_path, monkeypatch, line):
    monkeypatch.setattr(text, "CHUNK_BYTES", 500)
    monkeypatch.setattr(text, "MAX_RECORD_BYTES", 100_000)
    source = append(tmp_path / "t.ndjson", [{"v": 1}, line, {"v": 2}])
    assert "line 2" in refusal("LIMIT_EXCEEDED", run_rows, "SELECT sum(v) FROM t", source).message
    assert run_rows("SELECT sum(v) FROM t", source, on_error="skip") == [(3,)]


@pytest.mark.parametrize("count", every(2, [1, 1200]))
def test_names_and_values_stay_text(tmp_path, count):
    name, value = "a\"; DROP TABLE 'x' --{0}/~.$", "'); SELECT \"<b>\\"
    source = append(tmp_path / "t.ndjson", [{name: value}] * count)
    quoted = '"' + name.replace('"', '""') + '"'
    done = ubik(
        "--from",
        source,
        f"SELECT {quoted}, maxMap({quoted}, 1) AS m FROM t GROUP BY ALL",
        "--checkpoint",
        tmp_path / "job.duckdb",
    )
    assert json.loads(done.stdout) == {name: value, "m": {"1": value}}


@pytest.mark.parametrize("select", every(3, ["o", "o.p", "unnest(o.ps)"]))
def test_an_object_used_whole_has_a_field_that_the_samples_missed(tmp_path, select):
    inner = [{"a": 1} | ({"z": 5} if i == 15_123 else {}) for i in range(30_000)]
    source = append(tmp_path / "t.ndjson", ({"i": i, "o": {"p": p, "ps": [p]}} for i, p in enumerate(inner)))
    assert "{'a': 1, 'z': 5}" in str(run_rows(f"SELECT {select} FROM t WHERE i = 15123", source))


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(("name", "start", "bad"), [("t.ndjson", '{"v":1}\n{"v":2}', "{"), ("t.csv", "v,w\n1,2", "3")])
def test_a_line_break_that_comes_later_is_no_line(tmp_path, name, start, bad, end):
    job = {"sql": "SELECT v FROM t", "source": tmp_path / name, "checkpoint": tmp_path / "job.duckdb"}
    (tmp_path / name).write_bytes(start.encode())
    assert run_rows(**job)
    (tmp_path / name).write_bytes((start + end + bad + end).encode())
    assert "line 3" in refusal("BAD_ROW", run_rows, **job).message


@pytest.mark.parametrize("count", [0, 30_000])
def test_a_column_that_the_samples_lack_may_share_its_name_with_a_result(tmp_path, count):
    source = append(tmp_path / "t.ndjson", ({"i": i} | ({"n": 7} if i == 15_123 else {}) for i in range(count)))
    assert run_rows("SELECT sum(n) AS n FROM t WHERE n > 0", source) == [(7 if count else None,)]


def test_a_dot_is_never_both_a_decimal_point_and_a_thousands_mark(tmp_path):
    (tmp_path / "t.csv").write_text("k;v\na;2.125\nb;3.25\nc;1,5\n")
    assert run_rows("SELECT v FROM t", tmp_path / "t.csv") == [("2.125",), ("3.25",), ("1,5",)]


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("k,v\na,1\nb\ud800,2\n".encode("utf-16", "surrogatepass"), None),
        (b"k,v\na,1\nb\xff,2\n", {"encoding": "shift_jis"}),
    ],
)
def test_a_line_that_is_broken_in_its_encoding_is_not_read_as_windows_1252(tmp_path, content, settings):
    (path := tmp_path / "t.csv").write_bytes(content)
    assert "line 3" in refusal("BAD_ROW", run_rows, "FROM t", path, csv=settings).message
    assert run_rows("FROM t", path, csv=settings, on_error="skip") == [("a", 1)]
