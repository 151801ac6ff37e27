"""The suites `command`, `restarts` and `clickhouse`, whose cases state their own results."""

import functools
import json

import pyarrow as pa

import ubik_duck

from .. import append, assert_close, flags, oracle, read_ndjson, refusal, ubik
from ..cases import FOLDER

_EVENTS = FOLDER / "combinator" / "events.ndjson"
_SCHEMA = json.loads((FOLDER / "combinator" / "schema.json").read_text())
_NEAREST_CODES = {"UNKNOWN_FUNCTION": "UNKNOWN_AGGREGATE_FUNCTION", "BAD_ARGUMENTS": "ILLEGAL_AGGREGATION"}


def _run_command(case, folder):
    source = case.get("source", "e.ndjson")
    append(folder / source.removeprefix("file://"), case.get("input").splitlines())
    return ubik("--from", source, case.sql, *flags(case.options), cwd=folder)


def printed(case, folder):
    done = _run_command(case, folder)
    assert (done.returncode, done.stderr, done.stdout.splitlines()) == (0, "", case.get("result").splitlines())


def printed_error(case, folder):
    done, (code, words) = _run_command(case, folder), case.error
    assert (done.returncode, done.stdout, json.loads(done.stderr)["error"]["code"]) == (2, "", code)
    assert words in done.stderr


def across_restarts(case, folder, batch_rows=None):
    options = case.options | {"checkpoint": folder / "job.duckdb", "to": folder / "out.ndjson"}
    inputs = case.directives["input"]
    for number, lines in enumerate(inputs, 1):
        source = append(folder / "e.ndjson", lines.splitlines())
        stats = ubik_duck.stream(case.sql, source, flush=number == len(inputs), batch_rows=batch_rows, **options).run()
    assert read_ndjson(folder / "out.ndjson") == case.result
    counts = json.loads(case.get("stats"))
    assert {name: getattr(stats, name) for name in counts} == counts


def across_restarts_row_by_row(case, folder):
    across_restarts(case, folder, batch_rows=1)


@functools.cache
def _connection():
    con = oracle()
    con.execute("CREATE TABLE events AS FROM read_json(?, columns := ?)", [str(_EVENTS), _SCHEMA]).fetchall()
    return con


def _with_states(case):
    con = _connection()
    if states := case.get("states"):
        con.execute("DROP TABLE IF EXISTS states").fetchall()
        ubik_duck.sql(con, states).create("states")
    return con


def _plain(value, kind):
    """Return a value as it was recorded: a struct is a list, and a map's keys are text."""
    if value is None:
        return None
    if pa.types.is_map(kind):
        return {str(key): _plain(item, kind.item_type) for key, item in value}
    if pa.types.is_struct(kind):
        return [_plain(value[field.name], field.type) for field in kind]
    return [_plain(item, kind.value_type) for item in value] if pa.types.is_list(kind) else value


def _assert_as_recorded(case, tables):
    got = {row["g"]: _plain(row["v"], table.schema.field("v").type) for table in tables for row in table.to_pylist()}
    (expected,) = case.result
    if case.get("unordered"):
        got, expected = ({g: v and sorted(v, key=str) for g, v in side.items()} for side in (got, expected))
    assert_close(got, expected)


def _our_code(case):
    code, _ = case.error
    return _NEAREST_CODES.get(code, code)


def one_off(case, folder):
    _assert_as_recorded(case, [ubik_duck.sql(_with_states(case), case.sql).to_arrow_table()])


def one_off_refused(case, folder):
    refusal(_our_code(case), ubik_duck.sql, _with_states(case), case.sql)


def across_a_restart(case, folder):
    lines = _EVENTS.read_text().splitlines()
    source = append(folder / "events.ndjson", lines[:23])
    options = {"schema": _SCHEMA, "batch_rows": 17, "checkpoint": folder / "job.duckdb"}
    if case.get("error"):
        refusal(_our_code(case), ubik_duck.stream, case.sql, source, **options)
        return
    first = ubik_duck.stream(case.sql, source, flush=False, **options).arrow()
    append(source, lines[23:])
    _assert_as_recorded(case, [first, ubik_duck.stream(case.sql, source, **options).arrow()])
