"""A stray time and its rewind, idle streams, and tables that change."""

import contextlib
import itertools
import os
import time

import pyarrow as pa
import pytest
from support import append, at, every, in_any_order, oracle, query, read_ndjson, refusal, rows_of, run_rows

import ubik_duck
from ubik_duck.api.repair import rewind

STRAY = {"ts": "2136-01-01 00:00:00", "id": 99}
MINUTES = "SELECT TUMBLE(ts, INTERVAL 1 MINUTE) AS w, count(*) AS n FROM e GROUP BY ALL"
BUCKETS = MINUTES.replace("TUMBLE(ts, INTERVAL 1 MINUTE)", "time_bucket(INTERVAL 1 MINUTE, ts)")
BAND = "FROM e LEFT JOIN e later ON later.ts BETWEEN e.ts AND e.ts + INTERVAL 40 SECOND"
# Each with its oracle, and the second at which the watermark stands after the rewind.
REWOUND = {
    "tumble": (MINUTES, BUCKETS, 120),
    "join": (f"SELECT e.id, later.id {BAND}", None, 111),
    "hop": (
        "SELECT window_end, count(*) FROM e GROUP BY HOP(ts, INTERVAL 30 SECOND, INTERVAL 1 MINUTE)",
        "SELECT time_bucket(INTERVAL 30 SECOND, ts) + to_seconds(i), count(*) FROM e, unnest([30, 60]) t(i) GROUP BY 1",
        120,
    ),
    "coarser": (
        f"SELECT TUMBLE(w, INTERVAL 3 MINUTE), max(n) FROM ({MINUTES}) GROUP BY 1",
        f"SELECT time_bucket(INTERVAL 3 MINUTE, w), max(n) FROM ({BUCKETS}) GROUP BY 1",
        180,
    ),
    "session": (
        "SELECT window_start FROM e GROUP BY SESSION(ts, INTERVAL 15 SECOND)",
        "SELECT ts FROM e QUALIFY coalesce(ts - lag(ts) OVER (ORDER BY ts) > INTERVAL 15 SECOND, true)",
        86,
    ),
    "frame": ("SELECT id, count(*) OVER (ORDER BY ts RANGE INTERVAL 35 SECOND PRECEDING) FROM e", None, 106),
    "sum": ("SELECT id, sum(id) OVER (ORDER BY ts) FROM e", None, 71),
    "asof": ("SELECT e.id, was.id FROM e ASOF LEFT JOIN e was ON e.ts > was.ts", None, 71),
}


@pytest.mark.parametrize("name", every(4, REWOUND))
@pytest.mark.slow
def test_a_rewind_takes_back_all_that_no_result_needs(name, tmp_path):
    sql, oracle_sql, second = REWOUND[name]
    before, after = [at(0, id=0), at(50, id=1), at(70, id=2), STRAY, STRAY], [at(s, id=s) for s in range(61, 200, 5)]
    after = [row for row in after if name != "hop" or not 90 <= row["id"] < 120]  # these would miss only one window
    source = append(tmp_path / "e.ndjson", before)
    options = {"checkpoint": tmp_path / "job.duckdb", "watermark_delay": "0s", "rejects": tmp_path / "late.ndjson"}
    with pytest.warns(UserWarning, match=r"e.ndjson, line 4 is dated 2136-01-01.*ubik rewind.*max_skew"):
        got = run_rows(sql, source, flush=False, **options)
    assert str(rewind(str(options["checkpoint"]))["watermark_was"]) == STRAY["ts"]
    append(source, after)
    got += run_rows(sql, source, **options)
    timely = [row for row in after if row["id"] >= second]
    assert len(read_ndjson(options["rejects"])) == len(after) - len(timely)
    con = oracle()
    con.from_arrow(pa.Table.from_pylist(before + timely)).project("id, ts::TIMESTAMP AS ts").create("e")
    assert in_any_order(got) == in_any_order(query(con, oracle_sql or sql))


def test_a_stray_row_in_the_past_is_named_by_the_rows_that_it_makes_late(tmp_path):
    rows = [{"ts": f"{year}-01-01 00:00:00"} for year in (2001, 2011, 2011, 2001)]
    with pytest.warns(UserWarning, match=r"e.ndjson, line 2 is dated 2011") as said:
        run_rows(MINUTES, append(tmp_path / "e.ndjson", rows), watermark_delay="0s")
    assert "watermark_delay" not in str(said[0].message)


def test_a_rewind_says_when_the_stray_window_has_been_emitted(tmp_path):
    with pytest.warns(UserWarning, match="ubik rewind"):
        run_rows(
            MINUTES,
            append(tmp_path / "e", [at(0), STRAY, STRAY]),
            watermark_delay="0s",
            checkpoint=tmp_path / "job",
            flush=True,
        )
    assert "still in the future" in rewind(str(tmp_path / "job"))["warning"]


@pytest.mark.filterwarnings("ignore:.*ubik rewind")
@pytest.mark.slow
def test_an_idle_stream_does_not_follow_a_stray_row(tmp_path):
    sql = "SELECT id FROM o ANTI JOIN p ON o.id = p.id AND p.ts BETWEEN o.ts AND o.ts + INTERVAL 10 MINUTE"
    streams = {"o": append(tmp_path / "o", [at(0, id=1), STRAY, STRAY]), "p": append(tmp_path / "p", [at(0, id=0)])}
    options = {"follow": True, "idle_timeout": "10ms", "on_idle": "advance", "checkpoint": tmp_path / "job"}
    with ubik_duck.stream(sql, streams=streams, **options) as stream:
        assert not any(itertools.islice(results_within(stream, 60), 20))
    assert str(rewind(str(tmp_path / "job"))["streams"]["o"]["watermark_was"]) == STRAY["ts"]


def test_only_a_stopped_job_is_rewound(tmp_path):
    path = str(tmp_path / "job.duckdb")
    refusal("CHECKPOINT_READ_FAILED", rewind, path)
    assert not os.listdir(tmp_path)
    with ubik_duck.stream("FROM e", append(tmp_path / "e.ndjson", [at(0)]), follow=True, checkpoint=path) as stream:
        next(stream)
        refusal("STATE_LOCKED", rewind, path)


def results_within(stream, seconds):
    """Each as it comes, and None now and then."""
    deadline = time.monotonic() + seconds
    with contextlib.closing(stream._live()) as deliveries:
        for results in deliveries:
            assert time.monotonic() < deadline
            yield results and rows_of(results.arrow())


@pytest.mark.slow
def test_idle_event_time_advances_and_does_not_jump(tmp_path):
    sql = "SELECT id FROM o ANTI JOIN p ON o.id = p.id AND p.ts BETWEEN o.ts AND o.ts + to_seconds(o.seconds)"
    streams = {
        "o": append(tmp_path / "o", [at(0, id=1, seconds=1), at(0, id=2, seconds=3600)]),
        "p": append(tmp_path / "p", [at(0, id=0)]),
    }
    with ubik_duck.stream(sql, streams=streams, follow=True, idle_timeout="100ms", on_idle="advance") as stream:
        results = results_within(stream, 60)
        assert next(filter(None, results)) == [(1,)]
        assert rows_of(stream.snapshot()) == [(2,)]
        append(streams["p"], [at(600, id=2)])
        while stream.stats.rows_in < 4:
            assert not next(results)
        assert (stream.stats.late, len(stream.snapshot())) == (0, 0)


def test_a_table_is_read_again_when_it_has_changed(tmp_path):
    source, names = append(tmp_path / "e.ndjson", [{"k": 1}]), tmp_path / "names.csv"
    names.write_text("k,name\n1,old\n")
    options = {"tables": {"names": names}, "table_refresh": "0s", "checkpoint": tmp_path / "job.duckdb"}
    with ubik_duck.stream("SELECT name FROM e JOIN names USING (k)", source, follow=True, **options) as stream:
        results = filter(None, results_within(stream, 60))
        assert next(results) == [("old",)]
        names.write_text("k,name\n1,newer\n")
        append(source, [{"k": 1}])
        assert next(results) == [("newer",)]
        names.write_text("k,other\n1,lost\n")
        append(source, [{"k": 1}])
        with pytest.warns(UserWarning, match="keeps the rows that it had"):
            assert next(results) == [("newer",)]
