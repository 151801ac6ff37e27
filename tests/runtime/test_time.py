"""Watermarks, and the rows that are left out."""

import datetime
import os
import random

import pytest
from support import append, at, every, read_ndjson, refusal, run_rows, ubik

import ubik_duck
from ubik_duck.operators import windows

TENS = "SELECT second(window_start) AS s, list(v) AS vs FROM e GROUP BY TUMBLE(ts, INTERVAL 10 SECOND)"
YEAR_2099 = {"ts": "2099-01-01 00:00:00", "v": 99}


def test_a_finite_source_has_no_watermark_and_an_iterable_has(tmp_path):
    rows = [at(1, v=1), at(25, v=2), at(2, v=3)]
    assert run_rows(TENS, append(tmp_path / "e.ndjson", rows)) == [(0, [1, 3]), (20, [2])]
    with pytest.warns(UserWarning, match="watermark_delay='16 seconds'"):
        assert run_rows(TENS, rows, watermark_delay="0s") == [(0, [1]), (20, [2])]
    assert run_rows(TENS, rows, watermark_delay=datetime.timedelta(seconds=16))[0] == (0, [1, 3])
    assert run_rows(TENS, rows, watermark_delay="15s")[0] == (0, [1])


@pytest.mark.parametrize("batch_rows", [None, 1, 2])
def test_every_row_left_out_is_accounted_for(tmp_path, batch_rows):
    rows = [
        at(21, v=1),
        {"v": 2},
        YEAR_2099,
        at(22, v=0),
        at(3, v=4),
        "[1]",
        at(23, v="x"),
        {"v": -1},
        at(2, v=-1),
        at(24, v=5),
    ]
    source, rejects = append(tmp_path / "e.ndjson", rows), tmp_path / "rejects.ndjson"
    sql = "SELECT list(100 // v) AS vs FROM e WHERE v >= 0 GROUP BY TUMBLE(ts, INTERVAL 10 SECOND)"
    stream = ubik_duck.stream(
        sql, source, watermark_delay="0s", max_skew="1 day", on_error="skip", rejects=rejects, batch_rows=batch_rows
    )
    assert stream.rows() == [{"vs": [100, 20]}]
    reasons = {2: "no_time", 3: "future", 4: "bad_row", 5: "late", 6: "bad_row", 7: "bad_row"}
    lines = (tmp_path / "e.ndjson").read_text().splitlines()
    expected = [{"reason": why, "position": f"{source}, line {n}", "raw": lines[n - 1]} for n, why in reasons.items()]
    assert read_ndjson(rejects) == expected
    assert (stream.stats.rows_in, stream.stats.late, stream.stats.rejected) == (10, 1, 5)


def test_a_failing_expression_names_its_row(tmp_path):
    source = append(tmp_path / "e.ndjson", [{"s": "1"}, {"s": "2"}, {"s": "x"}, {"s": "y"}])
    sql = "WITH c AS (SELECT s::INTEGER AS n FROM e) SELECT sum(n) FROM c"
    assert "line 3: Conversion Error" in refusal("BAD_ROW", run_rows, sql, source).message
    assert run_rows(sql, source, on_error="skip") == [(3,)]


@pytest.mark.parametrize("seed", every(5, range(5)))
def test_max_skew_is_judged_row_by_row_across_restarts(tmp_path, seed):
    rng = random.Random(seed)
    times = [rng.choice([i, i, i + 500, i + 40_000]) + 3000 * (i > 15) for i in range(30)]
    greatest, kept = None, []
    for i, time in enumerate(times):
        ahead = (greatest is None or time - greatest >= 400) and i < 29 and time - times[i + 1] >= 400
        if not ahead:
            greatest = max(time, greatest or 0)
            kept.append(i)
    sql = "SELECT list(v) FROM e GROUP BY TUMBLE(ts, INTERVAL 1 DAY)"
    for start in range(0, 30, 10):
        source = append(tmp_path / "e.ndjson", [at(times[i], v=i) for i in range(start, start + 10)])
        got = run_rows(
            sql,
            source,
            max_skew="400s",
            checkpoint=tmp_path / "job.duckdb",
            flush=start == 20,
            batch_rows=rng.randint(1, 9),
        )
    assert got == [(kept,)]


def test_offsets_are_honoured_whatever_the_machines_zone(tmp_path):
    source = append(
        tmp_path / "e.ndjson",
        [{"ts": t} for t in ("2026-01-01T02:00:01+02:00", "2026-01-01T00:00:02Z", "2026-01-01 00:00:03")],
    )
    done = ubik(
        "--from",
        source,
        "SELECT window_start, count(*) AS n FROM e GROUP BY TUMBLE(ts, INTERVAL 1 DAY)",
        env=os.environ | {"TZ": "Asia/Tokyo"},
    )
    assert done.stdout == '{"window_start":"2026-01-01 00:00:00+00","n":3}\n'


def test_updates_come_after_each_batch():
    rows = [at(1, v=1), at(2, v=2), at(11, v=3)]
    assert run_rows(TENS.replace("second(window_start)", "window_start"), rows, emit="updates", batch_rows=1) == [
        (datetime.datetime(2026, 1, 1, 0, 0, second), values) for second, values in ((0, [1]), (0, [1, 2]), (10, [3]))
    ]


@pytest.mark.parametrize(
    ("sql", "options", "words"),
    [
        ("SELECT sum(v) FROM e GROUP BY ts", {"emit": "updates"}, "every group key"),
        ("SELECT v, count(*) FROM e GROUP BY v ORDER BY 2", {"emit": "updates"}, "ORDER BY"),
        ("SELECT window_end, count(*) FROM e GROUP BY SESSION(ts, INTERVAL 1 HOUR)", {"emit": "updates"}, "sessions"),
        (f"{TENS} ORDER BY vs", {"follow": True, "emit": "final"}, "never ends"),
    ],
)
def test_what_would_need_a_retraction_is_refused(sql, options, words):
    assert words in refusal("NOT_SUPPORTED", ubik_duck.stream, sql, [at(1, v=1)], **options).message


@pytest.mark.parametrize(("kind", "step", "size"), [("TUMBLE", 3, 3), ("HOP", 2, 5), ("HOP", 5, 2), ("CUMULATE", 2, 6)])
@pytest.mark.parametrize(("unit", "zone"), [("micros", None), ("days", "Europe/Paris")])
def test_python_and_sql_number_windows_alike(kind, step, size, unit, zone):
    ruler = windows.Ruler(unit, zone, origin=1)
    window = windows.Window(kind, step, size, ruler, "TIMESTAMP", "")
    for number in (-7, -1, 0, 5):
        start = window.start_of(number)
        assert start == windows.at(window.start, number)
        for time in (start - 1, start):
            assert window.first_of(time) == windows.at(window.first, time)
