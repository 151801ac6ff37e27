"""How rows are cut into chunks, and what a worker makes of one, changes no result."""

import json
import random

import pyarrow as pa
import pytest
from pyarrow import parquet
from support import append, assert_close, every, oracle, query, read_ndjson, run_rows

import ubik_duck
from ubik_duck.connectors.files import bundling


def test_values_that_a_worker_leaves_ungrouped_give_the_same_result(tmp_path, monkeypatch):
    monkeypatch.setattr("ubik_duck.runtime.worker._MANY_ROWS", 0)
    rng = random.Random(0)
    rows = [{"k": i % 19, "nothing": None, "v": i if i < 20 else rng.choice([None, 3, 3, 50])} for i in range(100)]
    source = append(tmp_path / "e.ndjson", rows)
    calls = "count(*), count(v), sum(v), avg(v), min(v::VARCHAR), max(v) FILTER (v < 9), count(*) FILTER (v > 3), sum(v / 3)"
    calls += (
        ", sum(v::DECIMAL(9, 2)), sum(v > 3), min(nothing), sum(v::FLOAT), median(v), count(DISTINCT v), entropy(v)"
    )
    sql = f"SELECT k, {calls} FROM {{}} GROUP BY k ORDER BY k"
    assert_close(
        run_rows(sql.format("e"), source, batch_rows=20, threads=1), query(oracle(), sql.format(f"'{source}'"))
    )


def write_small_file(path, rng, first):
    rows = [
        {"ts": f"2026-01-01 00:00:{max(0, first + i - rng.choice([0, 0, 0, 9])):02}", "v": str(rng.randrange(9))}
        for i in range(rng.randint(1, 4))
    ]
    if path.suffix == ".parquet":
        return parquet.write_table(pa.Table.from_pylist(rows), path)
    is_csv = path.suffix == ".csv"
    lines = ["ts,v"] * is_csv + [",".join(row.values()) if is_csv else json.dumps(row) for row in rows]
    lines += rng.choice([[], [], [""], ['2026-01-01,"open' if is_csv else '{"ts":'], ['closed",1'] * is_csv])
    return path.write_text("\n".join(lines) + rng.choice(["", "\n"]))


@pytest.mark.parametrize("kind", every(3, ["ndjson", "csv", "parquet"]))
def test_small_files_give_the_same_results_and_rejects_when_joined(tmp_path, monkeypatch, kind):
    rng, folder = random.Random(kind), tmp_path / "in"
    folder.mkdir()
    for number in range(12):
        write_small_file(folder / f"{number:02}.{kind}", rng, 4 * number)
    sql = "SELECT window_start, sum(v) AS v, list(_file) AS files FROM e GROUP BY TUMBLE(ts, INTERVAL 3 SECOND)"
    options = {"schema": "ts TIMESTAMP, v BIGINT", "watermark_delay": "0s", "on_error": "skip"}
    joined, chunk = [], bundling._Bundle.chunk
    monkeypatch.setattr(bundling._Bundle, "chunk", lambda bundle: joined.append(len(bundle.pieces)) or chunk(bundle))

    def run(name, **more):
        with pytest.warns(UserWarning, match="late") as said:
            rows = ubik_duck.stream(sql, folder, rejects=tmp_path / name, **options, **more).rows()
        return rows, read_ndjson(tmp_path / name), [str(each.message).replace(name, "") for each in said]

    assert run("joined.ndjson") == run("alone.ndjson", batch_rows=100)
    assert max(joined) > 2
