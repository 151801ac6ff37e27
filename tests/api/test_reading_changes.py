"""What each kind of reader gets of a result that changes."""

import json
import warnings

import pyarrow as pa
import pytest
from support import append, at, every, query, refusal, rows_of, ubik

import ubik_duck

TOP = "SELECT k, sum(v) AS s FROM e GROUP BY k ORDER BY s DESC LIMIT 1"
LAST = "SELECT k, v FROM e QUALIFY row_number() OVER (PARTITION BY k ORDER BY ts DESC) = 1 ORDER BY k"
CHANGES = [("insert", "a", 1), ("delete", "a", 1), ("insert", "b", 2)]


@pytest.fixture
def source(tmp_path):
    return append(tmp_path / "e.ndjson", [at(0, k="a", v=1), at(1, k="b", v=2)])


@pytest.mark.parametrize(
    "read",
    every(
        5,
        [
            pa.table,
            lambda stream: pa.Table.from_batches(list(stream)),
            lambda stream: stream.arrow(),
            lambda stream: pa.Table.from_pylist(stream.rows()),
            lambda stream: pa.Table.from_pandas(stream.df()),
        ],
    ),
)
def test_op_comes_first_for_every_reader(source, read):
    table = read(stream := ubik_duck.stream(TOP, source, emit="changes", batch_rows=1))
    assert table.column_names == stream.schema.names == ["_op", "k", "s"]
    assert rows_of(table) == CHANGES


def test_a_result_that_never_changes_has_op_too(source):
    table = ubik_duck.stream("SELECT v FROM e", source, emit="changes").arrow()
    assert table.schema == ubik_duck.validate("SELECT v FROM e", source, emit="changes")
    assert table.to_pylist() == [{"_op": "insert", "v": 1}, {"_op": "insert", "v": 2}]


@pytest.mark.long
def test_an_empty_csv_has_op_in_its_header(source):
    assert (
        ubik("--from", source, "SELECT k FROM e WHERE v > 5", "--emit", "changes", "--output", "csv").stdout
        == "_op,k\n"
    )


def test_a_column_of_the_same_name_is_refused(source):
    sql = "SELECT k AS _OP FROM e"
    assert "has a column _op" in refusal("BIND_ERROR", ubik_duck.validate, sql, source, emit="changes").message
    assert ubik_duck.validate(sql, source).names == ["_OP"]


def test_a_delete_in_a_wider_type_is_warned_of(source):
    with ubik_duck.stream(TOP, source, follow=True) as stream, pytest.warns(UserWarning) as heard:
        next(stream)
        append(source, [at(2, k="b", v=0.5)])
        assert rows_of(next(stream)) == [("delete", "b", 2.0), ("insert", "b", 2.5)]
    assert any("s from HUGEINT to DOUBLE" in str(warning.message) for warning in heard)


def test_a_backfill_into_a_file_cannot_gain_op(source, tmp_path):
    job = {"checkpoint": tmp_path / "job.duckdb", "to": str(tmp_path / "out.csv")}
    ubik_duck.stream(TOP, source, **job).run()
    assert (
        "--emit changes" in refusal("CHECKPOINT_JOB_MISMATCH", ubik_duck.stream, TOP, source, follow=True, **job).hint
    )


@pytest.mark.parametrize(
    ("sql", "to", "emit", "said"),
    [
        (TOP, "{}/out.csv", None, (True, False)),
        (TOP, "{}/out.csv", "changes", (False, False)),
        (TOP, "duckdb://{}/out.duckdb/out", None, (False, False)),
        ("SELECT date_trunc('hour', ts), count(*) FROM e GROUP BY ALL", "parquet://{}/out", None, (True, True)),
        ("SELECT ts::DATE AS day, count(*) FROM e GROUP BY day", "{}/out.ndjson", None, (True, True)),
        ("SELECT count(*) FROM e GROUP BY TUMBLE(ts, INTERVAL 1 HOUR)", "{}/out.ndjson", None, (False, False)),
    ],
)
def test_revisions_that_go_by_default_into_a_file_are_warned_of(source, tmp_path, sql, to, emit, said):
    with warnings.catch_warnings(record=True, action="always") as heard:
        ubik_duck.validate(sql, source, follow=True, to=to.format(tmp_path), emit=emit)
    text = " ".join(str(warning.message) for warning in heard)
    assert ("must not be summed" in text, "TUMBLE" in text) == said


@pytest.mark.long
def test_the_command_gives_that_warning_as_json(source, tmp_path):
    done = ubik("--from", source, TOP, "--follow", "--to", tmp_path / "out.csv", "--explain")
    assert "must not be summed" in json.loads(done.stderr)["warning"]


@pytest.mark.parametrize(("sql", "current"), [(LAST, [("a", 5), ("b", 2)]), (TOP, [("a", 6)])])
@pytest.mark.long
def test_snapshot_and_ubik_state_show_the_current_result(source, tmp_path, sql, current):
    append(source, [at(2, k="a", v=5)])
    job = {"checkpoint": tmp_path / "job.duckdb", "emit": "changes", "batch_rows": 1}
    with ubik_duck.stream(sql, source, **job) as stream:
        assert stream.snapshot().column_names == stream.schema.names[1:]
        assert [rows_of(stream.snapshot()) for _ in stream][-1] == current
    assert rows_of(ubik_duck.stream(sql, source, **job).snapshot()) == current
    assert query(ubik_duck.connect(), f"FROM ubik_state('{job['checkpoint']}')") == current


@pytest.mark.long
def test_ubik_stream_gives_changes_but_with_a_checkpoint_the_current_result(source, tmp_path):
    con, call = ubik_duck.connect(), f"FROM ubik_stream('{TOP}', '{source}', emit := 'changes', batch_rows := 1"
    assert query(con, f"{call})") == CHANGES
    call += f", checkpoint := '{tmp_path}/job.duckdb'"
    assert query(con, f"{call})") == query(con, f"{call})") == [("b", 2)]
    append(source, [at(2, k="a", v=5)])
    followed = [("insert", "b", 2), ("delete", "b", 2), ("insert", "a", 6)]
    assert query(con, f"{call}, follow := true) LIMIT 3") == followed
    assert query(con, f"{call})") == [("a", 6)]


@pytest.mark.parametrize("delay", ["NULL", "'0s'"])
@pytest.mark.long
def test_the_current_result_counts_open_windows(source, tmp_path, delay):
    append(source, [at(61, k="a", v=7), at(121, k="a", v=5)])
    best = "SELECT sum(v) AS s FROM e GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE) ORDER BY s DESC LIMIT 2"
    options = f"emit := 'changes', watermark_delay := {delay}, checkpoint := '{tmp_path}/job.duckdb'"
    call = f"FROM ubik_stream('SELECT median(s) FROM ({best})', '{source}', {options})"
    assert query(ubik_duck.connect(), call) == [(6,)]


@pytest.mark.parametrize(("sql", "kept"), [(LAST, []), ("SELECT k, v FROM e ORDER BY v", [("a", 1)])])
@pytest.mark.long
def test_a_relation_can_be_read_and_followed_in_turn(source, tmp_path, sql, kept):
    con, call = ubik_duck.connect(), f"FROM ubik_stream('{sql}', '{source}', checkpoint := '{tmp_path}/job.duckdb'"
    assert query(con, f"{call})") == [("a", 1), ("b", 2)]
    assert query(con, f"{call}, follow := true) LIMIT 2") == [("insert", "a", 1), ("insert", "b", 2)]
    append(source, [at(2, k="a", v=5)])
    assert sorted(query(con, f"{call})")) == [*kept, ("a", 5), ("b", 2)]


def test_show_ends_with_the_current_result(source, monkeypatch):
    views = []

    class Handle:
        def __init__(self, view, **_):
            self.update(view)

        def update(self, view, **_):
            views.append(view["text/html"].partition("</table>")[0])

    monkeypatch.setattr("IPython.display.display", Handle)
    ubik_duck.stream(TOP, source, emit="changes", batch_rows=1).show()
    assert ">b<" in views[-1] and ">a<" not in views[-1] and "_op" not in views[-1]
