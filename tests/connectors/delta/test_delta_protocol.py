"""A Delta table beside other writers and readers: RESTORE, edits, the change data feed and NOT NULL."""

import json

import pyarrow as pa
import pytest
from support import every, in_any_order, refusal, rows_of
from test_delta import ROWS, SUMS, TEXTS, UNKEYED, UNPAID, DeltaJob, before_next_file, deltalake

COUNTS = "SELECT k, v, count(*) AS n FROM e GROUP BY ALL HAVING n < 3"


def accept(error):
    exec(error.hint.split("in Python: ")[1])


def turn_feed_on(job, **settings):
    job.table.open().alter.set_table_properties({"delta.enableChangeDataFeed": "true"} | settings)
    return job.table.open().version()


def feed(job, start):
    changes = pa.table(job.table.open().load_cdf(start))
    return in_any_order(rows_of(changes.select(["_change_type", *job.table.arrow().column_names])))


@pytest.mark.parametrize("partition_by", every(2, [None, "k"]))
def test_a_restore_stops_the_job_until_it_is_undone(tmp_path, partition_by):
    job = DeltaJob(tmp_path, SUMS, emit="updates", partition_by=partition_by)
    job.run(("a/ %", 1), (None, 1))
    old = job.table.open().version()
    job.run(("a/ %", 2), (None, 3))
    job.table.open().restore(old)
    assert "RESTORE" in refusal("SINK_ERROR", job.run, ("c", 1)).message
    job.table.open().restore(old + 1)
    job.check()


@pytest.mark.long
def test_a_restore_is_noticed_after_optimize_and_vacuum(tmp_path):
    job = DeltaJob(tmp_path, SUMS, emit="updates")
    job.run(("a", 1)), job.run(("b", 1))
    old = job.table.open().version()
    job.run(("a", 2))
    job.table.open().restore(old)
    job.table.open().optimize.compact()
    job.table.open().vacuum(0, dry_run=False, enforce_retention_duration=False, full=True)
    assert "RESTORE" in refusal("SINK_ERROR", job.run).message


@pytest.mark.long
def test_what_leaves_the_results_columns_alone_is_no_edit(tmp_path):
    sql = "SELECT k, to_timestamp(v) AS at, count(*) AS n FROM e GROUP BY ALL"
    job = DeltaJob(tmp_path, sql, emit="updates", partition_by="at")
    job.run(("a", 1), ("c", None)), job.run(("b", 1))
    before = job.table.open().version()
    job.table.open().optimize.compact()
    job.table.open().restore(before)
    job.table.open().alter.add_columns([deltalake.Field("note", "string")])
    job.table.open().update(new_values={"note": "seen"})
    assert [(k, n, note) for k, _, n, note in job.run(("a", 1))] == [("a", 2, None), ("b", 1, "seen"), ("c", 1, "seen")]


@pytest.mark.parametrize("sql", every(2, [UNKEYED, UNPAID]))
def test_a_change_that_finds_no_row_stops_the_job(tmp_path, sql):
    job, edit = DeltaJob(tmp_path, sql, emit="changes"), {"s": "s + 100"} if sql == UNKEYED else {"k": "upper(k)"}
    job.run(("a", 2), ("b", 3))
    job.table.open().update(edit)
    assert "UPDATE" in refusal("SINK_ERROR", job.run).message
    job.table.open().alter.set_table_description("the edit is no longer in the log")
    job.table.open().create_checkpoint()
    for commit in sorted((tmp_path / "out/_delta_log").glob("*.json"))[:-1]:
        commit.unlink()
    error = refusal("SINK_ERROR", job.run, ("a", 2))
    assert "lacks the row" in error.message and len(job.table.rows()) == 2
    accept(error)
    assert len(job.run()) == 3


@pytest.mark.long
def test_an_edit_can_be_undone_or_accepted(tmp_path):
    job = DeltaJob(tmp_path, ROWS)
    job.run(("a", 1))
    job.table.open().update({"v": "v + 1"})
    refusal("SINK_ERROR", job.run, ("b", 1))
    job.table.open().update({"v": "v - 1"})
    job.check()
    job.table.open().update({"v": "7"})
    accept(refusal("SINK_ERROR", job.run, ("c", 1)))
    assert job.run() == [("a", 7), ("b", 7), ("c", 1)]


def check_the_feed_has_only_what_changed(job):
    job.run(("a/ %", 1), ("a/ %", 2), (None, 1), (None, 1))
    start = turn_feed_on(job)
    job.check(("a/ %", 1), (None, 1), ("b", 1))
    assert feed(job, start) == [
        ("delete", None, 1, 2),
        ("insert", "b", 1, 1),
        ("update_postimage", "a/ %", 1, 2),
        ("update_preimage", "a/ %", 1, 1),
    ]


@pytest.mark.parametrize("partition_by", every(2, ["k", None]))
def test_the_feed_has_only_what_changed(tmp_path, partition_by):
    check_the_feed_has_only_what_changed(DeltaJob(tmp_path, COUNTS, emit="changes", partition_by=partition_by))


@pytest.mark.long
@pytest.mark.xdist_group("s3")
def test_the_feed_on_s3(tmp_path, s3):
    from ubik_duck.connectors.delta.log import commit_file
    from ubik_duck.connectors.storage import S3Storage

    check_the_feed_has_only_what_changed(job := DeltaJob(tmp_path, COUNTS, s3, emit="changes", partition_by="k"))
    with pytest.raises(FileExistsError):
        S3Storage(job.table.uri).write_new(commit_file(0), b"{}")


@pytest.mark.long
@pytest.mark.parametrize(
    ("sql", "emit", "partition_by"),
    [(SUMS, "updates", "k"), (UNKEYED, "changes", None), (f"{SUMS} ORDER BY s", "final", "k")],
)
def test_the_feed_adds_up_to_the_table(tmp_path, sql, emit, partition_by):
    job, texts = DeltaJob(tmp_path, sql, emit=emit, partition_by=partition_by), TEXTS[:-1]
    rows = job.run(*((text, 2) for text in texts))
    start = turn_feed_on(job, **{"delta.checkpointInterval": "2"})
    for v in (1, 0, 3):
        job.check(*((text, v) for text in texts[v:]))
        job.table.open().optimize.compact()
    for kind, *row in sorted(feed(job, start), key=lambda change: change[0] in ("delete", "update_preimage")):
        (rows.remove if kind in ("delete", "update_preimage") else rows.append)(tuple(row))
    assert in_any_order(rows) == in_any_order(job.answer()) == in_any_order(job.table.polars().rows())
    assert list((tmp_path / "out/_delta_log").glob("*.checkpoint.parquet"))


@pytest.mark.long
def test_a_commit_with_change_files_yields_to_another_writer_and_to_append_only(tmp_path, monkeypatch):
    job = DeltaJob(tmp_path, SUMS, emit="updates")
    job.run(("a", 1)), job.run(("b", 1))
    start = turn_feed_on(job)
    before_next_file(monkeypatch, lambda: job.table.open().optimize.compact())
    job.check(("a", 2))
    assert feed(job, start) == [("update_postimage", "a", 3), ("update_preimage", "a", 1)]
    job.table.open().alter.set_table_properties({"delta.appendOnly": "true"})
    assert "appendOnly" in refusal("SINK_ERROR", job.run, ("a", 1)).message


def test_an_add_and_its_remove_spell_a_zoned_partition_in_utc(tmp_path):
    sql = "SELECT to_timestamp(v / 8) AS p, count(*) AS n FROM e GROUP BY p"
    job = DeltaJob(tmp_path, sql, emit="updates", partition_by="p")
    job.run(("a", 1)), job.check(("a", 1))
    actions = map(json.loads, max((tmp_path / "out/_delta_log").glob("*.json")).read_text().splitlines())
    values = [action[kind]["partitionValues"] for action in actions for kind in ("add", "remove") if kind in action]
    assert values == [{"p": "1970-01-01T00:00:00.125000Z"}] * 2


@pytest.mark.parametrize(
    "sql", every(3, [ROWS, "SELECT k, [{'v': v}] AS v FROM e", "SELECT k, sum(v) AS v FROM e GROUP BY k"])
)
def test_a_wider_type_rounds_no_stored_number(tmp_path, sql):
    job = DeltaJob(tmp_path, sql)
    stored = job.run(("a", 2**53 + 1), ("b", 1))
    code, words = ("CHECKPOINT_JOB_MISMATCH", "past 2^53") if "GROUP" in sql else ("SINK_ERROR", str(2**53 + 1))
    assert words in refusal(code, job.run, ("c", 0.5), schema="v DOUBLE").message
    assert in_any_order(job.table.rows()) == stored


@pytest.mark.long
def test_a_great_number_that_a_double_holds_is_widened(tmp_path):
    job = DeltaJob(tmp_path, ROWS)
    job.run(("a", 2**53), ("b", -(2**60)))
    assert job.run(("c", 0.5), schema="v DOUBLE") == [("a", 2**53), ("b", -(2**60)), ("c", 0.5)]
