"""Answers recorded from ClickHouse."""

import json

import pyarrow as pa
import pytest
from support import CASES, append, assert_close, every, oracle, refusal

import ubik_duck

FOLDER = CASES / "combinators"
ALL = json.loads((FOLDER / "cases.json").read_text())
SCHEMA = json.loads((FOLDER / "schema.json").read_text())
NEAREST = {"UNKNOWN_FUNCTION": "UNKNOWN_AGGREGATE_FUNCTION", "BAD_ARGUMENTS": "ILLEGAL_AGGREGATION"}


@pytest.fixture(scope="module")
def con():
    con = oracle()
    source = "read_json(?, columns := ?)"
    con.execute(f"CREATE TABLE events AS FROM {source}", [str(FOLDER / "events.ndjson"), SCHEMA]).fetchall()
    return con


def plain(value, kind):
    if value is None:
        return None
    if pa.types.is_map(kind):
        return {str(key): plain(item, kind.item_type) for key, item in value}
    if pa.types.is_struct(kind):
        return [plain(value[field.name], field.type) for field in kind]
    return [plain(item, kind.value_type) for item in value] if pa.types.is_list(kind) else value


def check(case, tables):
    got = {row["g"]: plain(row["v"], table.schema.field("v").type) for table in tables for row in table.to_pylist()}
    expected = case["expect"]
    if case["unordered"]:
        got, expected = ({g: v and sorted(v, key=str) for g, v in side.items()} for side in (got, expected))
    assert_close(got, expected)


@pytest.mark.parametrize("case", ALL, ids=lambda case: case["name"])
def test_one_off(con, case):
    if "stage1" in case:
        con.execute("DROP TABLE IF EXISTS states").fetchall()
        ubik_duck.sql(con, case["stage1"]).create("states")
    if "error" in case:
        refusal(NEAREST.get(case["error"], case["error"]), ubik_duck.sql, con, case["sql"])
    else:
        check(case, [ubik_duck.sql(con, case["sql"]).to_arrow_table()])


@pytest.mark.parametrize(
    "case", every(12, [case for case in ALL if "stage1" not in case]), ids=lambda case: case["name"]
)
def test_stream_with_a_restart(case, tmp_path):
    lines = (FOLDER / "events.ndjson").read_text().splitlines()
    source = append(tmp_path / "events.ndjson", lines[:23])
    options = {"schema": SCHEMA, "batch_rows": 17, "checkpoint": tmp_path / "job.duckdb"}
    if "error" in case:
        refusal(NEAREST.get(case["error"], case["error"]), ubik_duck.stream, case["sql"], source, **options)
        return
    first = ubik_duck.stream(case["sql"], source, flush=False, **options).arrow()
    append(source, lines[23:])
    check(case, [first, ubik_duck.stream(case["sql"], source, **options).arrow()])
