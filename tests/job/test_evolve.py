"""A checkpoint takes a changed job, and its results stay DuckDB's."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import warnings

import duckdb
import pytest
from support import (
    ROOT,
    append,
    assert_close,
    at,
    every,
    folded,
    in_any_order,
    oracle,
    query,
    read_ndjson,
    refusal,
    run_rows,
    ubik,
)
from support.thaw import thaw

import ubik_duck
from ubik_duck.runtime.delivery import Deliverer

ROWS = [at(7 * i, id=i, k="abc"[i % 3], v=i * 37 % 23, x=i % 5 + 0.1) for i in range(40)]
MINUTE = "TUMBLE(ts, INTERVAL 1 MINUTE)"
MISMATCH = "CHECKPOINT_JOB_MISMATCH"


class EvolvingJob:
    """A job whose query changes from run to run. Its source is a folder, which has the first 22 rows, until `grow`."""

    def __init__(self, folder, **options):
        self.folder, self.source, self.sink = folder, folder / "logs", folder / "out.duckdb"
        self.source.mkdir()
        append(self.source / "1.ndjson", ROWS[:22])
        self.options = {"checkpoint": folder / "job.duckdb", "watermark_delay": "0", **options}
        self.to = f"duckdb://{self.sink}/t"

    def run(self, sql, **options):
        return run_rows(sql, self.source, **self.options | options)

    def grow(self, *, loses_old_rows=False):
        append(self.source / ("2.ndjson" if loses_old_rows else "1.ndjson"), ROWS[22:])
        if loses_old_rows:
            os.remove(self.source / "1.ndjson")

    def table(self, columns="*"):
        with duckdb.connect(self.sink) as con:
            return in_any_order(query(con, f"SELECT {columns} FROM t"))

    def duckdb(self, sql):
        con, path = oracle(), self.folder / "all.ndjson"
        path.unlink(missing_ok=True)
        con.read_json(append(path, ROWS)).create_view("e")
        return in_any_order(query(con, sql))


@pytest.fixture
def job(tmp_path):
    return EvolvingJob(tmp_path)


def plain(calls, rest=""):
    return f"SELECT k, {calls} FROM e GROUP BY k {rest}"


def minutes(calls):
    return f"SELECT window_start AS w, k, {calls} FROM e GROUP BY k, {MINUTE}"


def by_minute(calls):
    return f"SELECT date_trunc('minute', ts) AS w, k, {calls} FROM e GROUP BY ALL"


TOP = "ORDER BY sum(v) DESC LIMIT 2"
FIRSTS = "(SELECT * FROM e QUALIFY row_number() OVER (PARTITION BY v) = 1)"
CHANGING = [
    (plain("count(*) AS n"), plain("max(x) AS hi, count(*) AS n, median(v) AS m, first(id) AS f"), {}),
    (plain("sum(v) AS s", TOP), plain("max(x) AS hi, sum(v) AS s", TOP), {"emit": "changes"}),
    (plain("sum(v) AS s", TOP), plain("max(x) AS hi, sum(v) AS s", TOP), {}),
    (plain("sum(x) AS s"), plain("sum(x) AS s, count(*) AS n", "HAVING max(id) > 37"), {"emit": "updates"}),
    (plain("min(v) AS lo, list(v) AS vs"), "SELECT k AS name, count(DISTINCT v) FROM e GROUP BY k", {}),
    ("SELECT count(*) AS n FROM e", "SELECT count(*) AS n, stddev(x) AS sd FROM e", {}),
    (f"SELECT count(*) AS n FROM {FIRSTS}", f"SELECT count(*) AS n, sum(v) AS s FROM {FIRSTS}", {}),
    (
        f"SELECT max(n) AS most FROM ({plain('count(*) AS n')})",
        f"SELECT max(n) AS most, sum(hi) AS his FROM ({plain('max(v) AS hi, count(*) AS n')})",
        {"emit": "changes"},
    ),
    (
        plain("count(*)").replace("BY k", "BY ROLLUP (k)"),
        plain("count(*), sum(v)").replace("BY k", "BY ROLLUP (k)"),
        {},
    ),
]


@pytest.mark.parametrize(("old", "new", "options"), every(9, CHANGING))
@pytest.mark.slow
def test_a_table_mirrors_the_new_query(job, old, new, options):
    job.run(old, to=job.to, **options)
    job.grow()
    with ubik_duck.stream(new, job.source, to=job.to, evolve=True, **job.options, **options) as stream:
        columns = ", ".join(f'"{name}"' for name in stream.arrow().column_names if name != "_op")
    assert_close(job.table(columns), job.duckdb(new))
    assert job.run(new, to=job.to, evolve=True, **options) == job.run(new, to=job.to, **options) == []


def test_delivered_windows_stay_and_open_ones_are_exact(job):
    job.run(minutes("count(*) AS n"), to=job.to, flush=False)
    job.grow()
    job.run(minutes("max(x) AS hi, count(*) AS n"), to=job.to, evolve=True)
    assert job.table() == job.duckdb(by_minute("count(*), CASE WHEN min(ts) >= '2026-01-01 00:02' THEN max(x) END"))


@pytest.mark.parametrize(
    "window", every(2, ["SESSION(ts, INTERVAL 30 SECOND)", "HOP(ts, INTERVAL 1 MINUTE, INTERVAL 3 MINUTE)"])
)
@pytest.mark.slow
def test_other_windows_end_as_if_the_query_had_never_changed(job, window):
    sql = f"SELECT window_start, k, {{}} FROM e GROUP BY k, {window}".format
    before = job.run(sql("min(v)"), flush=False)
    job.grow()
    after = job.run(new := sql("min(v), median(id), sum(x)"), evolve=True)
    assert_close(after, run_rows(new, job.source)[len(before) :])


def test_stored_parts_give_an_aggregate_without_the_source(job):
    job.run(plain("sum(v), count(v), median(x)"))
    job.grow(loses_old_rows=True)
    new = plain("quantile_cont(x, 0.2), avg(v), sum(v) * 2")
    with warnings.catch_warnings(action="error"):
        assert_close(job.run(new, evolve=True, watermark_delay=None), job.duckdb(new))


def test_without_the_source_open_groups_get_null_and_never_a_partial_number(job):
    job.run(minutes("sum(v)"), flush=False)
    job.grow(loses_old_rows=True)
    calls = ["count(*)", "avg(v)", "list(x)", "arg_max(id, v)"]
    with pytest.warns(UserWarning, match="NULL for the groups that are open"):
        rows = job.run(minutes(f"sum(v), {', '.join(calls)}"), evolve=True, flush=False)
    rows += job.run(minutes(f"sum(v), {', '.join(calls)}"))
    known = (f"CASE WHEN min(id) >= 22 THEN {call} END" for call in calls)
    assert_close(in_any_order(rows), job.duckdb(by_minute(f"sum(v), {', '.join(known)}") + " HAVING min(id) > 17"))


@pytest.mark.long
def test_an_unknown_result_stays_unknown_through_the_next_change(job):
    job.run(plain("sum(v)"))
    job.grow(loses_old_rows=True)
    with pytest.warns(UserWarning, match="count"):
        job.run(plain("sum(v), count(v)"), evolve=True)
    with pytest.warns(UserWarning, match="avg"):
        assert job.run(plain("count(v), avg(v), sum(v)"), evolve=True) == job.duckdb(plain("NULL, NULL, sum(v)"))
    passing = f"SELECT count(*) FROM ({plain('sum(v)', 'HAVING count(v) > 1')})"
    for sql in (plain("sum(v), sum(count(v)) OVER ()"), plain("count(v) AS n", "ORDER BY n LIMIT 1"), passing):
        assert "needs them all" in refusal(MISMATCH, job.run, sql, evolve=True).message


@pytest.mark.filterwarnings("ignore:.*late row")
@pytest.mark.long
def test_rows_that_a_flush_made_late_stay_late(job):
    job.run(minutes("min(v)"))
    job.grow()
    job.run(minutes("min(v)"), flush=False)
    assert in_any_order(job.run(minutes("min(v), count(*)"), evolve=True)) == job.duckdb(
        by_minute("min(v), count(*)") + " HAVING min(id) > 34"
    )


@pytest.mark.filterwarnings("ignore:.*late row")
@pytest.mark.parametrize("lists_late_rows", every(2, [True, False]))
def test_a_session_is_read_again_only_without_the_rows_that_a_flush_made_late(job, lists_late_rows):
    sql = "SELECT k, {} FROM e GROUP BY k, SESSION(ts, INTERVAL 30 SECOND)".format
    job.run(sql("min(v)"), flush=True)
    job.grow()
    job.run(sql("min(v)"), flush=False)
    if lists_late_rows:
        rows = job.run(sql("min(v), count(*)"), evolve=True)
        assert in_any_order(rows) == job.duckdb("SELECT k, min(v), count(*) FROM e WHERE id > 25 GROUP BY k")
    else:
        with duckdb.connect(job.options["checkpoint"]) as con:
            con.execute("DELETE FROM job.ubik.rejects").fetchall()
        with pytest.warns(UserWarning, match="give the same rows"):
            assert {row[2] for row in job.run(sql("min(v), count(*)"), evolve=True)} == {None}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*(late|watermark)")
def test_a_job_that_was_rewound_is_read_again_exactly(job):
    append(job.source / "1.ndjson", [{"ts": "2036-01-01 00:00:00", "k": "z", "v": 0}, *ROWS[22:28]])
    job.run(minutes("min(v)"), flush=False)
    assert ubik("rewind", job.options["checkpoint"]).returncode == 0
    append(job.source / "1.ndjson", ROWS[28:])
    job.run(minutes("min(v)"), flush=False)
    rows = job.run(minutes("min(v), count(*)"), evolve=True)
    assert rows[:-1] == job.duckdb(by_minute("min(v), count(*)") + " HAVING min(id) > 34")


@pytest.mark.long
def test_a_replay_stops_where_each_file_was_left(job):
    append(job.source / "2.ndjson", ROWS[30:])
    job.run(plain("min(v)"))
    append(job.source / "1.ndjson", ROWS[22:30])
    assert job.run(new := plain("min(v), sum(id)"), evolve=True) == job.duckdb(new)


def test_changes_fold_to_the_new_result(job):
    changes = job.run(plain("sum(v) AS s", TOP), emit="changes")
    job.grow()
    changes += job.run(new := plain("sum(v) + max(id) AS s", "ORDER BY s LIMIT 2"), emit="changes", evolve=True)
    assert folded(changes) == job.duckdb(new)


@pytest.mark.long
def test_an_aggregate_over_a_join(job):
    sql = """SELECT {} FROM e a JOIN e b ON a.k = b.k AND b.ts BETWEEN a.ts AND a.ts + INTERVAL 30 SECOND
        WHERE a.v <> b.v""".format
    job.run(sql("count(*)"), flush=False)
    job.grow()
    assert "join_1" in refusal(MISMATCH, job.run, sql("count(*), sum(b.x)"), evolve=True).message
    assert job.run(new := sql("count(*), sum(b.v)"), evolve=True) == job.duckdb(new)


@pytest.mark.long
def test_a_coarser_window_gains_an_aggregate_of_a_new_one(job):
    sql = "SELECT window_start, {} FROM ({}) GROUP BY TUMBLE(w, INTERVAL 10 MINUTE)".format
    job.run(sql("sum(n)", minutes("count(*) AS n")), flush=False)
    job.grow()
    rows = job.run(sql("sum(n), max(hi)", minutes("count(*) AS n, max(x) AS hi")), evolve=True)
    assert [row[1:] for row in rows] == job.duckdb("SELECT count(*), max(x) FROM e")


@pytest.mark.parametrize(
    "source", every(2, ["(SELECT ts, k, v + 1 AS v FROM e)", "e AS renamed", "(SELECT k, v AS v, ts FROM (FROM e))"])
)
def test_a_call_is_known_by_what_it_is_computed_from(job, source):
    sql = "SELECT k, sum(v) FROM {} GROUP BY k".format
    job.run(sql("e"), flush=False)
    job.grow()
    assert sorted(job.run(sql(source), evolve=True)) == sorted(job.duckdb(sql(source)))


REFUSED = [
    (minutes("sum(v)").replace("FROM e", "FROM e WHERE v > 1"), "input of the step aggregate_1"),
    (minutes("sum(v)").replace("1 MINUTE", "2 MINUTE"), "window of the step aggregate_1"),
    (minutes("sum(v)").replace("BY k", "BY k, id"), "keys or the window of the step aggregate_1"),
    (minutes("sum(v)").replace("FROM e", "FROM (SELECT ts, upper(k) AS k, v FROM e)"), "keys or the window"),
    (minutes("sum(v)") + " ORDER BY 3 LIMIT 1", "aggregate_1 must keep every window"),
    (minutes("sum(v)").replace("FROM e", f"FROM {FIRSTS}"), "deduplicate_1 is new"),
]


@pytest.mark.slow
def test_any_other_change_is_refused_by_its_step_and_nothing_is_written(job):
    job.run(minutes("sum(v)"), flush=False)
    before = job.options["checkpoint"].read_bytes()
    for sql, cause in REFUSED:
        assert cause in refusal(MISMATCH, job.run, sql, evolve=True).message
    assert REFUSED[0][1] in refusal(MISMATCH, job.run, REFUSED[0][0]).hint
    new = minutes("sum(v), max(x)")
    assert "would take this change" in refusal(MISMATCH, job.run, new).hint
    with ubik_duck.stream(new, job.source, evolve=True, **job.options) as stream:
        assert "aggregate_1 gains max(x), by reading the source again" in stream.explain()
    assert job.options["checkpoint"].read_bytes() == before


def test_a_text_sink_with_other_columns_needs_a_new_to_which_gets_what_waited(job):
    first, second = job.folder / "1.out.ndjson", job.folder / "2.out.ndjson"
    job.run(old := minutes("count(*) AS n"), to=first, flush=False)
    job.grow()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "pwrite", lambda *_: os.close(-1))
        refusal("SINK_ERROR", job.run, old, to=first, flush=False)
    new = minutes("max(v) AS hi, count(*) AS n")
    assert "new sink" in refusal(MISMATCH, job.run, new, to=first, evolve=True).hint
    job.run(new, to=second, evolve=True)
    rows = read_ndjson(first) + read_ndjson(second)
    assert sorted((row["k"], row["n"]) for row in rows) == sorted(row[1:] for row in job.duckdb(by_minute("count(*)")))
    assert [row["hi"] is None for row in read_ndjson(second)] == [True] * 6 + [False] * 3


def test_a_source_that_has_moved_goes_on_where_it_stood(job):
    job.run(sql := plain("count(*)"))
    other = job.folder / "other"
    other.mkdir()
    append(other / "1.ndjson", ROWS[1:])
    refusal(MISMATCH, run_rows, sql, other, evolve=True, **job.options)
    job.source = shutil.copytree(job.source, job.folder / "moved")
    assert job.run(sql, evolve=True) == []
    job.grow()
    assert job.run(sql) == job.duckdb(sql)


@pytest.mark.long
def test_another_file_beside_the_old_one_is_no_move(job):
    sql, job.source = plain("count(*)"), job.source / "1.ndjson"
    job.run(sql)
    job.source = append(job.source.with_name("other.ndjson"), ROWS[1:])
    assert "does not have what was read" in refusal(MISMATCH, job.run, sql, evolve=True).message


def test_an_unknown_result_is_never_made_into_an_answer(job):
    job.run(plain("count(*)"))
    job.grow(loses_old_rows=True)
    for calls, rest in [("count(*)", "HAVING max(v) > 0"), ("coalesce(max(v), 0)", ""), ("greatest(max(v), 1)", "")]:
        assert "is unknown for some groups" in refusal(MISMATCH, job.run, plain(calls, rest), evolve=True).message
    with pytest.warns(UserWarning, match="is NULL"):
        assert job.run(plain("round(max(v) / 2)"), evolve=True) == [(k, None) for k in "abc"]


def test_delivered_windows_keep_their_type(job):
    job.run(minutes("max(v) AS a"), to=job.to, flush=False)
    assert "would be DOUBLE" in refusal(MISMATCH, job.run, minutes("avg(v) AS a"), to=job.to, evolve=True).message


@pytest.mark.slow
def test_a_delivery_that_a_crash_left_unacknowledged_is_not_repeated(job):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Deliverer, "_acknowledge", lambda *_: 1 / 0)
        job.run(minutes("count(*) AS n"), to=job.to, emit="updates")
    job.run(minutes("max(v) AS hi, count(*) AS n"), to=job.to, emit="updates", evolve=True)
    assert job.table("w, k, n") == job.duckdb(by_minute("count(*)").replace("FROM e", "FROM e WHERE id < 22"))


@pytest.mark.long
def test_a_new_column_gets_its_type_from_rows_that_come_later(job):
    job.run(minutes("count(*)"), flush=False)
    os.remove(job.source / "1.ndjson")
    with pytest.warns(UserWarning, match="NULL"):
        job.run(new := minutes("count(*), sum(x), max(id)"), evolve=True, flush=False)
    append(job.source / "2.ndjson", ROWS[22:])
    assert_close(job.run(new)[3:], job.duckdb(by_minute("count(*), sum(x), max(id)") + " HAVING min(id) > 25"))


@pytest.mark.long
def test_a_job_that_has_had_no_row_takes_any_query(job):
    (job.source / "1.ndjson").write_text("")
    job.run(plain("count(*) AS n"), to=job.to, flush=False, schema="k VARCHAR")
    append(job.source / "1.ndjson", ROWS)
    job.run(minutes("count(*) AS n"), to=job.to, evolve=True)
    assert job.table("w, k, n") == job.duckdb(by_minute("count(*)"))


@pytest.mark.long
@pytest.mark.parametrize("loses_old_rows", [False, True])
def test_a_users_aggregate(job, loses_old_rows):
    ubik_duck.register_aggregate(
        "longest",
        update=lambda xs: max(xs.to_pylist()),
        merge=max,
        finish=int,
        state_type="BIGINT",
        result_type="BIGINT",
    )
    job.run(plain("longest(v)"))
    job.grow(loses_old_rows=loses_old_rows)
    with warnings.catch_warnings(action="ignore"):
        rows = job.run(plain("longest(id), longest(v)"), evolve=True)
    assert rows == job.duckdb(plain("NULL, max(v)" if loses_old_rows else "max(id), max(v)"))


@pytest.mark.long
@pytest.mark.xdist_group("kafka")
def test_a_topic_is_read_again_as_far_as_the_job_had_come(job, cluster):
    url = cluster.url(topic := cluster.topic())
    cluster.send(topic, 0, ROWS[:10])
    cluster.send(topic, 1, ROWS[10:22])
    run_rows(plain("min(v)"), url, **job.options)
    cluster.send(topic, 0, ROWS[22:])
    assert run_rows(new := plain("min(v), sum(id)"), url, evolve=True, **job.options) == job.duckdb(new)


@pytest.mark.slow
def test_the_example_in_the_docs(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for command, shown in re.findall(
        r"^\$ ubik (.*)\n((?:\{.*\n)+)", (ROOT / "docs/evolve.md").read_text(), re.MULTILINE
    ):
        assert ubik(*shlex.split(command), cwd=tmp_path).stdout == shown


def test_version_1_evolves(tmp_path, monkeypatch):
    old = thaw("v1", "plain", tmp_path)
    monkeypatch.chdir(tmp_path)
    new = old | {"sql": old["sql"].replace("SELECT ", "SELECT count(*) + 1 AS more, ", 1), "to": None}
    fresh = {name: setting for name, setting in new.items() if name not in ("checkpoint", "rejects")}
    assert_close(run_rows(**new, evolve=True), run_rows(**fresh))


def test_explain_shows_control_characters_escaped():
    with ubik_duck.stream("SELECT v AS \"a\x1b[2J\nb\", '\x07' FROM e", [{"v": 1}]) as stream:
        said = stream.explain()
    assert said.replace("\n", "").isprintable() and said.count("a\\x1b[2J\\nb") > 1


KILLED = [
    (minutes("count(*) AS n"), minutes("count(*) AS n, max(v) AS hi"), "final"),
    (plain("sum(v) AS s", TOP), plain("sum(v) AS s, max(v) AS hi", TOP), "changes"),
]


@pytest.mark.parametrize(
    ("old", "new", "emit", "steps"),
    [(*KILLED[0], [3]), *(pytest.param(*each, None, marks=pytest.mark.long) for each in KILLED)],
)
@pytest.mark.slow
def test_a_kill_at_any_step_loses_nothing(tmp_path, old, new, emit, steps):
    """Steps 1 and 2 end the replay, and 3 and 4 are just before the evolution's commit and just after."""

    def begun(name):
        (folder := tmp_path / str(name)).mkdir()
        job = EvolvingJob(folder, emit=emit, to=f"duckdb://{folder}/out.duckdb/t")
        job.run(old, flush=False)
        job.grow()
        return job

    (unbroken := begun("unbroken")).run(new, evolve=True)
    for step in steps or itertools.count(1):
        job = begun(step)
        flags = [part for name, setting in job.options.items() for part in (f"--{name.replace('_', '-')}", setting)]
        victim = [sys.executable, ROOT / "tests/crash/victim.py", str(step), "--from", job.source, new, "--evolve"]
        status = subprocess.run([*victim, *flags], timeout=120).returncode
        job.run(new, evolve=True)
        assert job.table() == unbroken.table()
        if status != -9:
            assert not status and not steps
            break


@pytest.mark.slow
def test_steps_with_one_fingerprint_find_their_own_state(job, monkeypatch):
    sums, maxima = plain("'sum' AS f, sum(v) AS x"), plain("'max' AS f, max(v) AS x")
    job.run(f"{sums} UNION ALL {maxima}", to=job.to)
    job.grow()
    monkeypatch.setattr("ubik_duck.job.plan.JobPlan.can_read_again", lambda *_: False)
    job.run(swapped := f"{maxima} UNION ALL {sums}", to=job.to, evolve=True)
    assert job.table() == job.duckdb(swapped)


@pytest.mark.slow
def test_equal_subqueries_can_become_one_cte(job):
    sums = plain("sum(v) AS s")
    job.run(f"SELECT k, b.s FROM ({sums}) a JOIN ({sums}) b USING (k)", to=job.to)
    job.grow()
    job.run(factored := f"WITH c AS ({sums}) SELECT k, b.s FROM c a JOIN c b USING (k)", to=job.to, evolve=True)
    assert job.run(factored, to=job.to) == [] and job.table() == job.duckdb(factored)


def test_a_join_with_a_table_knows_which_name_is_which_column(job):
    sql = "SELECT k, sum(v) FROM (SELECT k, v, {} FROM e) JOIN (VALUES (1), (2)) t(n) ON p = n AND q < 5 GROUP BY k".format
    job.run(sql("v AS p, id AS q"))
    refusal("CHECKPOINT_JOB_MISMATCH", job.run, sql("id AS p, v AS q"), evolve=True)
