"""Checkpoints and State values of every format version go on as if this release had written them."""

import gzip
import json
import shutil
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest
from formats.freeze import ORIGIN, STOPPED_AFTER
from pyarrow import parquet
from support import append, assert_close, oracle, query, read_ndjson, rows_of, run_rows

import ubik_duck
from ubik_duck.checkpoint.store import FORMAT_VERSION

FORMATS = Path(__file__).with_name("formats")
VERSIONS = [FORMATS / f"v{number}" for number in range(1, FORMAT_VERSION + 1)]


def thaw(folder):
    (folder / "job.duckdb").write_bytes(gzip.decompress((folder / "job.duckdb.gz").read_bytes()))
    with duckdb.connect(folder / "job.duckdb") as con:
        moved = "UPDATE job.ubik.job SET job = replace(job, $1, $2), progress = replace(progress, $1, $2)"
        con.execute(moved, [str(ORIGIN), str(folder)]).fetchall()


def finish(job):
    """All that the job has given, once it has run to its end in the current folder."""
    stream = ubik_duck.stream(source="e.ndjson", checkpoint="job.duckdb", **job)
    results = stream.rows()
    if job["to"] == "out.ndjson":
        results = read_ndjson("out.ndjson")
    elif job["to"]:
        with duckdb.connect("job.duckdb") as con:
            results = query(con, "FROM 'out/*.parquet'" if job["to"] == "parquet://out" else "FROM results ORDER BY k")
    rejects = [(row["reason"], row["position"].split()[-1], row["raw"]) for row in read_ndjson("rejects.ndjson")]
    return results, sorted(rejects), stream.stats.rows_in, stream.stats.late, stream.stats.future


@pytest.mark.parametrize("name", ["tumble", "hop", "session", "plain"])
@pytest.mark.parametrize("version", VERSIONS, ids=lambda version: version.name)
def test_a_checkpoint_resumes(version, name, tmp_path, monkeypatch):
    job, outcomes = json.loads((version / name / "job.json").read_text()), []
    thaw(shutil.copytree(version / name, tmp_path / "resumed"))
    (tmp_path / "unbroken").mkdir()
    for folder in ("resumed", "unbroken"):
        monkeypatch.chdir(tmp_path / folder)
        shutil.copy(version / "events.ndjson", "e.ndjson")
        with ubik_duck.stream(source="e.ndjson", checkpoint="job.duckdb", **job) as planned:
            assert planned.stats.rows_in == (STOPPED_AFTER if folder == "resumed" else 0)
        outcomes.append(finish(job))
    assert outcomes[0][0]
    assert_close(*outcomes)


@pytest.mark.parametrize("version", VERSIONS, ids=lambda version: version.name)
def test_states_merge_with_new_ones(version, tmp_path):
    old, lines = parquet.read_table(version / "states.parquet"), (version / "events.ndjson").read_text().splitlines()
    calls = old.column_names[1:]

    def grouped(items):
        return f"SELECT k, {', '.join(items)} FROM e GROUP BY k ORDER BY k"

    states = grouped(f'{call.replace("(", "State(", 1)} AS "{call}"' for call in calls)
    new = ubik_duck.stream(states, append(tmp_path / "e.ndjson", lines[STOPPED_AFTER:])).arrow()
    con = oracle()
    con.register("e", pa.concat_tables([old, new.cast(old.schema)]))
    merged = ubik_duck.sql(con, grouped(f'{call.split("(")[0]}Merge("{call}")' for call in calls)).to_arrow_table()
    assert_close(rows_of(merged), run_rows(grouped(calls), version / "events.ndjson", on_error="skip"))
