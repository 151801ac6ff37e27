import json
import random

import pyarrow as pa
import pytest
from plain_text import assert_same_result, read_cases, stream_with_restart
from support import ROOT, at, oracle

SIDE_INPUT = pa.table({"key": range(7), "value": list("abcdefg")})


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


@pytest.mark.parametrize(
    "case", list(read_cases(ROOT / "sql" / "nexmark.sql")), ids=lambda case: case.name.split(":")[1].strip()
)
def test_query(case, tmp_path):
    rows, con = list(bids(3000)), oracle()
    con.register("side_input", SIDE_INPUT)
    con.from_arrow(pa.Table.from_pylist(rows)).project("* REPLACE (date_time::TIMESTAMP AS date_time)").create("bid")
    options = {"watermark_delay": "4s", "batch_rows": 1100, "tables": {"side_input": SIDE_INPUT}}
    got = stream_with_restart(case.sql, list(map(json.dumps, rows)), tmp_path, 1400, **options)
    assert len(got)
    assert_same_result(got, con, case.oracle)
