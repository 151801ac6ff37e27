"""A later run over a DataFrame gives the right answer, or SOURCE_CHANGED."""

import json
import zlib

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import every, oracle, query, refusal, run_rows

from ubik_duck.checkpoint.migrate.connectors import position as upgraded_position

TOTAL = "SELECT sum(v) FROM e"
EDITS = [
    ("1", "2"),
    ("NULL::VARCHAR", "''"),
    ("0.1::DOUBLE", "nextafter(0.1::DOUBLE, 1)"),
    ("12345678901234567890.01::DECIMAL(38, 2)", "12345678901234567890.02"),
    ("['a, b']", "['a', 'b']"),
    ("{x: 'NULL'}", "{x: NULL}"),
    ("'\\xFF'::BLOB", "'\\xFE'::BLOB"),
    ("INTERVAL 30 DAY", "INTERVAL 1 MONTH"),
]


@pytest.fixture
def job(tmp_path):
    return tmp_path / "job.duckdb"


@pytest.mark.parametrize(("old", "new"), every(8, EDITS))
def test_an_edit_in_the_middle_is_refused(job, old, new):
    def rows(middle):
        return oracle().sql(f"SELECT if(range = 500, {middle}, {old}) AS v FROM range(1000)")

    sql = "SELECT count(DISTINCT v) FROM e"
    before, after = (rows(each).to_arrow_table() for each in (old, new))
    run_rows(sql, before, checkpoint=job, batch_rows=300)
    refusal("SOURCE_CHANGED", run_rows, sql, after, checkpoint=job)
    assert run_rows(sql, before, checkpoint=job) == []


def test_rows_that_change_places_are_refused(job):
    values = list(range(1000))
    run_rows("SELECT list(v) FROM e", pd.DataFrame({"v": values}), checkpoint=job)
    values[500:502] = 501, 500
    refusal("SOURCE_CHANGED", run_rows, "SELECT list(v) FROM e", pd.DataFrame({"v": values}), checkpoint=job)


def test_the_library_the_batches_and_unread_columns_may_change(job):
    for rows, make in enumerate((pd.DataFrame, pl.DataFrame, pa.table), 1):
        e = make({"v": list(range(200 * rows)), "note": [str(rows)] * 200 * rows})
        assert run_rows(TOTAL, e, checkpoint=job, batch_rows=70 * rows) == [(sum(range(len(e))),)]


def test_a_column_that_evolve_adds_is_checked_from_then_on(job):
    frame, wider = pd.DataFrame({"v": range(1000), "w": 1}), "SELECT sum(v), sum(w) FROM e"
    run_rows(TOTAL, frame, checkpoint=job)
    assert run_rows(wider, frame, checkpoint=job, evolve=True) == [(499_500, 1000)]
    frame.loc[500, "w"] = 2
    refusal("SOURCE_CHANGED", run_rows, wider, frame, checkpoint=job)


def test_the_position_of_an_older_version_is_taken_and_renewed(job):
    frame = pd.DataFrame({"v": [1] * 200, "t": pd.to_timedelta([90] * 200, "min")})
    run_rows(TOTAL, frame, checkpoint=job)
    with duckdb.connect(job) as con:
        progress = json.loads(query(con, "SELECT progress FROM job.ubik.job")[0][0])
        older = {"rows": 200, "checksum": zlib.crc32(b'{"v":1,"t":"01:30:00"}' * 128)}
        progress["streams"][""]["position"] = upgraded_position("python", older)
        con.execute("UPDATE job.ubik.job SET progress = ?", [json.dumps(progress)]).fetchall()
    refusal("SOURCE_CHANGED", run_rows, TOTAL, frame.assign(v=2), checkpoint=job)
    assert run_rows(TOTAL, frame, checkpoint=job) == []
    frame.loc[100, "v"] = 2
    refusal("SOURCE_CHANGED", run_rows, TOTAL, frame, checkpoint=job)
