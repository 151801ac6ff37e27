import collections
import json
import random

import pyarrow as pa
import pytest
from plain_text import assert_same_result, read_cases, stream_with_restart
from support import ROOT, append, at, oracle, query, rows_of

import ubik_duck

SIDE_INPUT = pa.table({"key": range(7), "value": list("abcdefg")})
CASES = {case.name.split(":")[1].strip(): case for case in read_cases(ROOT / "sql" / "nexmark.sql")}


def bids(count):
    rng = random.Random(7)
    for i in range(count):
        yield {
            "auction": 1000 + rng.randrange(20 + i // 10),
            "bidder": rng.randrange(60),
            "price": int(10 ** rng.uniform(2, 8)),
            "channel": rng.choice(["Apple", "Google", "Baidu", "channel-7", "channel-8"]),
            "url": f"https://example.com/{rng.choice('abc')}/x{i % 5}/y/item.htm?query=1"
            + rng.choice(["", f"&channel_id={i % 9}"]),
            "date_time": at(10 + i // 10 - rng.randrange(4))["ts"],
            "extra": "".join(rng.choices("abcd", k=8)),
        }


def bid_oracle(rows):
    con = oracle()
    con.register("side_input", SIDE_INPUT)
    con.from_arrow(pa.Table.from_pylist(rows)).project("* REPLACE (date_time::TIMESTAMP AS date_time)").create("bid")
    return con


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_query(case, tmp_path):
    con = bid_oracle(rows := list(bids(3000)))
    options = {"watermark_delay": "4s", "batch_rows": 1100, "tables": {"side_input": SIDE_INPUT}}
    got = stream_with_restart(case.sql, list(map(json.dumps, rows)), tmp_path, 1400, **options)
    assert len(got)
    assert_same_result(got, con, case.oracle)


@pytest.mark.parametrize("name", ["q18", "q19"])
def test_query_while_following(name, tmp_path):
    rows, result = list(bids(3000)), collections.Counter()
    source = append(tmp_path / "bid.ndjson", rows[:1000])
    with ubik_duck.stream(CASES[name].sql, source, follow=True, checkpoint=tmp_path / "job.duckdb") as stream:
        for end in (1000, 2000, 3000):
            while stream.stats.rows_in < end:
                for op, *row in rows_of(next(stream)):
                    result[tuple(row)] += {"insert": 1, "delete": -1}[op]
            assert result == collections.Counter(query(bid_oracle(rows[:end]), CASES[name].oracle))
            append(source, rows[end : end + 1000])
