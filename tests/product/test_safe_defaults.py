"""With no option set, a job gives DuckDB's answer, or stops with nothing lost."""

import csv
import random

import pytest
from support import append, at, every, refusal, rows_of, run_rows, ubik
from support.jobs import UNPAID, Job, follow_until

import ubik_duck

MINUTES = "SELECT minute(window_start) AS m, count(*) AS n FROM e GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE)"


def on_day(day, second=0):
    return {"ts": f"2026-01-{day + 1:02} 00:{second // 60:02}:{second % 60:02}"}


@pytest.mark.parametrize("options", [{"follow": True}, {"flush": False}])
def test_a_late_row_stops_the_job_before_it_is_committed(options, tmp_path):
    job = Job(tmp_path, MINUTES)
    append(job.source, map(at, [0, 70, 200, 30]))
    error = refusal("LATE_ROW", list, job.stream(**options))
    assert (
        "line 4" in error.message and "watermark_delay='141 seconds'" in error.hint and "start over" not in error.hint
    )
    assert rows_of(job.stream(watermark_delay="141s").arrow()) == [(0, 2), (1, 1), (3, 1)]


def test_a_late_row_in_an_iterable_or_a_pipe_stops_the_job():
    refusal("LATE_ROW", run_rows, MINUTES, map(at, [0, 70, 30]))
    done = ubik("--from", "-", MINUTES, input='{"ts": "2026-01-01 00:01:10"}\n{"ts": "2026-01-01 00:00:30"}\n')
    assert done.returncode == 1 and "LATE_ROW" in done.stderr


def test_a_row_whose_results_are_final_says_so(tmp_path):
    job = Job(tmp_path, MINUTES)
    append(job.source, map(at, [0, 70]))
    job.stream(flush=False).rows()
    append(job.source, [at(30)])
    assert "start over" in refusal("LATE_ROW", job.stream().rows).hint
    with pytest.warns(UserWarning, match="1 late row"):
        assert rows_of(job.stream(watermark_delay="0s").arrow()) == [(1, 1)]


def test_a_window_that_a_flush_has_closed_stays_closed(tmp_path):
    job = Job(tmp_path, MINUTES)
    append(job.source, [at(0)])
    job.stream(flush=True).rows()
    append(job.source, map(at, [1, 60]))
    with pytest.warns(UserWarning, match="closed by a flush"):
        assert rows_of(job.stream().arrow()) == [(1, 1)]


@pytest.mark.parametrize("batch_rows", [1, None])
@pytest.mark.parametrize("place", [0, 1, 3])
def test_one_row_far_ahead_makes_no_other_late(place, batch_rows):
    rows = list(map(at, [0, 10, 60, 61]))
    rows.insert(place, {"ts": "2136-01-01 00:30:00"})
    assert run_rows(MINUTES, iter(rows), batch_rows=batch_rows) == [(0, 2), (1, 2), (30, 1)]


def test_a_gap_moves_the_watermark_once_the_next_row_confirms_it(tmp_path):
    job, given = Job(tmp_path, MINUTES, flush=False), []
    for row in (on_day(0), on_day(3), on_day(3, 1)):
        append(job.source, [row])
        given.append(rows_of(job.stream().arrow()))
    assert given == [[], [], [(0, 1)]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", every(4, range(12)))
def test_strays_are_the_same_in_batches_of_any_size(seed):
    rng = random.Random(seed)
    days = [max(0, min(27, i // 3 + rng.choice([0, 0, 0, -1, 2, 3, 9]))) for i in range(50)]
    greatest, timely = days[0], []
    for day, following in zip(days, [*days[1:], -9], strict=True):
        timely += [day] * (day >= greatest)
        if day <= greatest + 1 or (following > greatest + 1 and day - following <= 1):
            greatest = max(greatest, day)
    sql = "SELECT day(window_start) - 1, count(*) FROM e GROUP BY TUMBLE(ts, INTERVAL 1 DAY)"
    got = run_rows(sql, map(on_day, days), watermark_delay="0s", batch_rows=rng.choice([2, 7, 50]))
    assert got == [(day, timely.count(day)) for day in sorted(set(timely))]


def test_a_pause_does_not_close_a_window_before_its_end(tmp_path):
    job = Job(tmp_path, MINUTES.replace("1 MINUTE", "1 HOUR"), follow=True, idle_timeout="10ms")
    append(job.source, [at(0)])
    with job.stream() as stream:
        steps = stream._live()
        assert not any(next(steps) for _ in range(15))
        append(job.source, map(at, [1, 3600]))
        assert rows_of(next(filter(None, steps)).arrow()) == [(0, 2)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("clause", "has_op"),
    [
        ("HAVING sum(v) > 0", True),
        ("HAVING count(*) < 3", True),
        ("HAVING count(*) = 3", True),
        ("HAVING count(*) > 3 AND avg(v) > 1", True),
        ("HAVING NOT max(v) > 3", True),
        ("HAVING max(v) > count(*)", True),
        ("HAVING count(*) >= 3 OR min(v) < 0", False),
        ("HAVING 3 < countIf(v > 1) AND k <> 'a'", False),
        ("HAVING max(v) > min(v)", False),
        ("", False),
    ],
)
def test_following_gives_changes_if_a_group_can_stop_passing(clause, has_op, tmp_path):
    source = append(tmp_path / "e.ndjson", [{"k": "a", "v": 1}])
    schema = ubik_duck.validate(f"SELECT k, sum(v) FROM e GROUP BY k {clause}", source, follow=True)
    assert (schema.names[0] == "_op") == has_op


def test_a_followed_reader_learns_that_the_order_was_paid(tmp_path):
    source = append(tmp_path / "e.ndjson", [{"k": "a", "v": 5}])
    with ubik_duck.stream(UNPAID, source, follow=True) as stream:
        assert rows_of(next(stream)) == [("insert", "a", 5)]
        append(source, [{"k": "a", "v": -5}])
        assert rows_of(next(stream)) == [("delete", "a", 5)]


def test_a_backfilled_file_is_followed_only_with_the_updates_that_the_user_chooses(tmp_path):
    job = Job(tmp_path, UNPAID, to=tmp_path / "due.csv")
    append(job.source, [{"k": "a", "v": 5}])
    job.stream().run()
    assert "emit='updates'" in refusal("CHECKPOINT_JOB_MISMATCH", job.stream, follow=True).hint
    append(job.source, [{"k": "a", "v": 1}])
    with job.stream(follow=True, emit="updates") as stream:
        follow_until(stream, 2)
    assert (tmp_path / "due.csv").read_text().split() == ["k,due", "a,5", "a,6"]


@pytest.mark.filterwarnings("ignore:1 row")
def test_a_row_with_no_time_is_a_reject_only_where_a_window_follows():
    rows = [at(0, k=1), {"ts": None, "k": 1}]
    unmatched = (
        "FROM e a ANTI JOIN e b ON a.k = b.k AND b.ts BETWEEN a.ts + INTERVAL 1 SECOND AND a.ts + INTERVAL 1 HOUR"
    )
    for sql, count, rejected in (
        (f"SELECT count(*) {unmatched}", 2, 0),
        (f"SELECT count(*) {unmatched} GROUP BY TUMBLE(a.ts, INTERVAL 1 HOUR)", 1, 1),
    ):
        stream = ubik_duck.stream(sql, iter(rows))
        assert (rows_of(stream.arrow()), stream.stats.no_time) == ([(count,)], rejected)


def test_a_first_arrival_with_no_time_shadows_its_duplicates():
    firsts = "(FROM e QUALIFY row_number() OVER (PARTITION BY k) = 1)"
    with pytest.warns(UserWarning, match="no_time"):
        rows = [at(0, k=0), {"ts": None, "k": 1}, at(1, k=1)]
        assert run_rows(MINUTES.replace("FROM e", f"FROM {firsts}"), iter(rows)) == [(0, 1)]


@pytest.mark.parametrize(
    ("escape_formulas", "escaped"),
    [
        (None, ["=1+1", "@x", "+f(1)", "-a|b", "-\n=1"]),
        (False, []),
        (True, ["=1+1", "@x", "+f(1)", "-a|b", "-\n=1", "-5 dB", "+33 1 23"]),
    ],
)
def test_text_that_a_spreadsheet_would_run_gets_a_quote(escape_formulas, escaped, tmp_path):
    texts, out = ["=1+1", "@x", "+f(1)", "-a|b", "-\n=1", "-5 dB", "+33 1 23", "a=b"], tmp_path / "out.csv"
    ubik_duck.stream("FROM e", [{"=t": text} for text in texts], to=out, escape_formulas=escape_formulas).run()
    written = [row[0] for row in csv.reader(out.open(newline=""))]
    assert written[1:] == [f"'{text}" if text in escaped else text for text in texts]
    assert written[0] == ("=t" if escape_formulas is False else "'=t")
