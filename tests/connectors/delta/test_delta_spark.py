"""Spark reads the Delta tables that jobs write, and jobs go on after Spark has worked on them."""

import collections
from datetime import UTC, datetime

import pytest
from support import in_any_order, refusal
from test_delta import SUMS, TEXTS, VALUES, DeltaJob

from scripts import spark

pytestmark = [pytest.mark.long, pytest.mark.skipif(not spark.HOME, reason="needs Spark: see scripts/spark.py")]


def job_in(tmp_path, name, sql, **options):
    (tmp_path / name).mkdir()
    return DeltaJob(tmp_path / name, sql, emit="changes", **options)


def ask(tmp_path, *statements):
    return [in_any_order(map(tuple, rows)) for rows in spark.answers(statements, tmp_path, "Asia/Tokyo")]


def table(job):
    return f"delta.`{job.table.uri}`"


def test_values_and_partitions_are_read_as_they_were_written(tmp_path):
    values = job_in(tmp_path, "values", f"SELECT {', '.join(f'{sql} AS x{i}' for i, sql in enumerate(VALUES))} FROM e")
    values.run(("a", 1))
    texts = job_in(tmp_path, "texts", SUMS.replace("sum(v)", "count(*)"), partition_by="k")
    texts.run(*((text, 1) for text in TEXTS)), texts.run(*((text, 1) for text in TEXTS))
    select = "to_timestamp(v / 8) AS tz, make_timestamp(v * 1001) AS ts, DATE '2026-01-01' + v::INT AS d, v"
    times = job_in(tmp_path, "times", f"SELECT {select} FROM e", partition_by="tz, ts, d")
    times.run(("a", 1), ("a", None))

    (row,) = values.table.rows()
    plain = {f"x{i}": value for i, value in enumerate(row) if type(value) in (int, str, bool)}
    plain |= {"unix_micros(x31)": (row[31] - datetime.fromtimestamp(0, UTC)) // datetime.resolution}
    whole, chosen, by_text, by_time = ask(
        tmp_path,
        f"SELECT to_json(struct(*)) FROM {table(values)}",
        f"SELECT {', '.join(plain)} FROM {table(values)}",
        f"SELECT * FROM {table(texts)}",
        f"SELECT unix_micros(tz), string(ts), string(d) FROM {table(times)}",
    )
    assert all(f'"x{i}":' in whole[0][0] for i in range(len(VALUES)))
    assert chosen == [tuple(plain.values())]
    assert by_text == in_any_order(texts.answer())
    assert by_time == [(125_000, "1970-01-01 00:00:00.001001", "2026-01-02"), (None, None, None)]


def test_the_change_feed_is_read_and_a_restore_is_noticed(tmp_path):
    sql = "SELECT k, v, count(*) AS n FROM e GROUP BY ALL HAVING n < 3"
    fed, restored = (job_in(tmp_path, name, sql, partition_by="k") for name in ("fed", "restored"))
    for job in (fed, restored):
        job.run(("a/ %", 1), ("a/ %", 2), (None, 1), (None, 1))
        job.table.open().alter.set_table_properties({"delta.enableChangeDataFeed": "true"})
    start = fed.table.open().version()
    fed.run(("a/ %", 1), (None, 1), ("b", 1)), fed.run(("b", 2)), restored.run(("a/ %", 1))

    changes, rows, *_ = ask(
        tmp_path,
        f"SELECT _change_type, k, v, n FROM table_changes('{table(fed)}', {start})",
        f"SELECT * FROM {table(fed)}",
        f"OPTIMIZE {table(fed)}",
        f"RESTORE {table(restored)} TO VERSION AS OF {start}",
    )
    assert collections.Counter(changes) == dict.fromkeys(
        [
            *(("update_preimage", "a/ %", 1, 1), ("update_postimage", "a/ %", 1, 2)),
            *(("delete", None, 1, 2), ("insert", "b", 1, 1), ("insert", "b", 2, 1)),
        ],
        1,
    )
    assert rows == in_any_order(fed.answer())
    fed.check(("b", 1))
    assert "RESTORE" in refusal("SINK_ERROR", restored.run, ("c", 1)).message
