"""The reference examples, letter for letter, and faults known from other stream engines."""

import json

import pytest
from support import CASES, append, read_ndjson, ubik

import ubik_duck

AGGREGATES = json.loads((CASES / "aggregates.json").read_text())
STREAMS = json.loads((CASES / "streams.json").read_text())


@pytest.mark.parametrize("case", AGGREGATES["cases"], ids=lambda case: case["sql"][7:50])
def test_command_prints_exactly(case, tmp_path):
    append(tmp_path / "sales.ndjson", AGGREGATES["rows"])
    done = ubik("--from", "file://sales.ndjson", case["sql"], cwd=tmp_path)
    if "error" in case:
        assert (done.returncode, done.stdout, json.loads(done.stderr)["error"]["code"]) == (2, "", case["error"])
    else:
        assert (done.returncode, done.stderr, done.stdout.splitlines()) == (0, "", case["lines"])


@pytest.mark.parametrize("batch_rows", [None, 1])
@pytest.mark.parametrize("case", STREAMS, ids=lambda case: case["name"])
def test_steps_on_one_checkpoint(case, batch_rows, tmp_path):
    options = case["options"] | {"checkpoint": tmp_path / "job.duckdb", "to": tmp_path / "out.ndjson"}
    for number, lines in enumerate(case["steps"], 1):
        source = append(tmp_path / "e.ndjson", lines)
        last = number == len(case["steps"])
        stats = ubik_duck.stream(case["sql"], source, flush=last, batch_rows=batch_rows, **options).run()
    assert read_ndjson(tmp_path / "out.ndjson") == case["expect"]
    assert (stats.late, stats.rejected) == (case["late"], case["rejected"])
