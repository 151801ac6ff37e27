import collections
import random
import re
from datetime import datetime, timedelta

import pyarrow as pa
import pytest
from support import ROOT, append, assert_close, every, folded, in_any_order, oracle, query, rows_of
from support.cases import assert_same_result, read_cases

import ubik_duck

pytestmark = pytest.mark.slow

SIDE_INPUT = pa.table({"key": range(1000, 1100), "value": list(map(str, range(100)))})
CASES = {case.title.partition(":")[0]: case for case in read_cases(ROOT / "sql" / "nexmark.sql")}
SECONDS = 300


def some_time(rng, second):
    """Up to three seconds out of order. Whole seconds make ties, and rows on the edges of windows and bands."""
    return datetime(2026, 1, 1) + timedelta(seconds=10 + second - rng.randrange(4))


def people(rng):
    for i in range(SECONDS):
        state = rng.choice(["AZ", "CA", "ID", "OR", "WA"])
        yield {
            "id": i,
            "name": f"name {i % 40}",
            "city": f"city {i % 7}",
            "state": state,
            "date_time": some_time(rng, i),
        }


def auctions(rng):
    for i in range(2 * SECONDS):
        opens = some_time(rng, i // 2)
        yield {
            "id": 1000 + i,
            "item_name": f"item {i}",
            "description": f"lot {i % 11}",
            "initial_bid": rng.randrange(100),
            "reserve": rng.randrange(100, 200),
            "date_time": opens,
            "expires": opens + timedelta(seconds=rng.randrange(20)),
            "seller": rng.choice([i // 100 * 50, i // 2 + rng.randrange(-8, 3)]),
            "category": 10 + rng.randrange(3),
            "extra": "".join(rng.choices("abcd", k=8)),
        }


def bids(rng):
    for i in range(10 * SECONDS):
        yield {
            "auction": 1000 + rng.choice([i // 250 * 50, i // 5 + rng.randrange(-25, 5)]),
            "bidder": rng.randrange(60),
            "price": 10 ** rng.randrange(2, 8) * rng.choice([1, 2, 5]),
            "channel": rng.choice(["Apple", "Google", "Baidu", "channel-7", "channel-8"]),
            "url": f"https://example.com/{rng.choice('abc')}/x{i % 5}/y/item.htm?query=1"
            + rng.choice(["", f"&channel_id={i % 9}"]),
            "date_time": some_time(rng, i // 10),
            "extra": "".join(rng.choices("abcd", k=8)),
            "_timestamp": datetime(2026, 1, 1) + timedelta(seconds=12 + i // 10),
        }


STREAMS = {
    "person": list(people(random.Random(5))),
    "auction": list(auctions(random.Random(6))),
    "bid": list(bids(random.Random(7))),
}
CUTS = {"person": 170, "auction": 220, "bid": 1400}  # each at another time, so that rows wait across the restart


def oracle_over(streams):
    con = oracle()
    con.register("side_input", SIDE_INPUT)
    for name, rows in streams.items():
        con.from_arrow(pa.Table.from_pylist(rows)).create(name)
    return con


def run_with_restart(sql, folder, **options):
    paths = {name: folder / f"{name}.ndjson" for name in STREAMS if re.search(rf"(FROM |JOIN |TUMBLE\(){name}\b", sql)}
    options |= {"streams": paths} if len(paths) > 1 else {"source": paths["bid"]}
    options |= {"checkpoint": folder / "job.duckdb", "watermark_delay": "4s", "batch_rows": 1100}
    for name, path in paths.items():
        append(path, STREAMS[name][: CUTS[name]])
    first = ubik_duck.stream(sql, flush=False, **options).arrow()
    for name, path in paths.items():
        append(path, STREAMS[name][CUTS[name] :])
    return pa.concat_tables([first, ubik_duck.stream(sql, **options).arrow()])


def test_the_suite_is_whole():
    assert list(CASES) == [f"q{number}" for number in range(23)]


@pytest.mark.parametrize("name", every(12, CASES))
def test_query(name, tmp_path):
    got = run_with_restart(CASES[name].sql, tmp_path, tables={"side_input": SIDE_INPUT})
    assert len(got)
    assert_same_result(got, oracle_over(STREAMS), CASES[name].oracle)


def test_q10_into_its_partitioned_sink(tmp_path):
    run_with_restart(CASES["q10"].sql, tmp_path, to=f"parquet://{tmp_path}/out", partition_by="day, minute")
    files = f"read_parquet('{tmp_path}/out/day=*/minute=*/*.parquet', hive_types_autocast = false)"
    assert_same_result(oracle().sql(f"FROM {files}").to_arrow_table(), oracle_over(STREAMS), CASES["q10"].oracle)


@pytest.mark.parametrize("name", every(3, ["q9", "q4", "q6"]))
def test_changes_after_a_join(name, tmp_path):
    got = folded(rows_of(run_with_restart(CASES[name].sql, tmp_path, emit="changes")))
    assert_close(in_any_order(got), in_any_order(query(oracle_over(STREAMS), CASES[name].oracle)))


@pytest.mark.parametrize("name", ["q18", "q19"])
def test_query_while_following(name, tmp_path):
    rows, result = STREAMS["bid"], collections.Counter()
    source = append(tmp_path / "bid.ndjson", rows[:1000])
    with ubik_duck.stream(CASES[name].sql, source, follow=True, checkpoint=tmp_path / "job.duckdb") as stream:
        for end in (1000, 2000, 3000):
            while stream.stats.rows_in < end:
                for op, *row in rows_of(next(stream)):
                    result[tuple(row)] += {"insert": 1, "delete": -1}[op]
            assert result == collections.Counter(query(oracle_over({"bid": rows[:end]}), CASES[name].oracle))
            append(source, rows[end : end + 1000])
