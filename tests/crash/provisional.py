"""A job that is run again as its source grows, and killed while it replaces its provisional results: python -m crash.provisional

It takes the number of kills for each query and sink. After each run that ends, the sink must be DuckDB's answer.
"""

import itertools
import random
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
from support import append, oracle, query
from support.suites.joins import one_shot

from .harness import SINKS, contents, events, run

# Values must be integers or text, with no NULL.
QUERIES = {
    "windows": """SELECT epoch(TUMBLE(ts, INTERVAL 20 SECOND))::BIGINT AS w, k, count(*) AS n
        FROM e GROUP BY k, TUMBLE(ts, INTERVAL 20 SECOND)""",
    "totals": "SELECT u % 20 AS b, sum(v)::BIGINT AS total FROM e GROUP BY b",
    "unmatched": """SELECT id FROM e a ANTI JOIN e b
        ON a.k = b.k AND b.v > 90 AND b.ts BETWEEN a.ts + INTERVAL 1 SECOND AND a.ts + INTERVAL 9 SECOND""",
}
ROWS_A_RUN = 50


def torture(sink, name, seed, plans, folder=None, after_each=lambda: None):
    """Add rows, kill a run by the next plan, and let the one after it end. Return the number of kills."""
    plans, con, kills = list(plans), oracle(), 0
    sent = [row for row in events(ROWS_A_RUN * (len(plans) + 2), random.Random(seed)) if isinstance(row, dict)]
    con.register("sent", pa.Table.from_pylist(sent))
    with tempfile.TemporaryDirectory() as temporary:
        folder, source = folder or Path(temporary), Path(temporary, "e.ndjson")
        args = ["--from", source, QUERIES[name], "--checkpoint", "job.duckdb", "--to", SINKS[sink]]
        args += ["--watermark-delay", "31s"] if name != "totals" else []
        for count, plan in zip(itertools.count(ROWS_A_RUN, ROWS_A_RUN), [{}, *plans]):
            append(source, sent[count - ROWS_A_RUN : count])
            if run(args, folder, delivery_rows=7, **plan):
                kills += 1
                after_each()
                run(args, folder, delivery_rows=7)
            after_each()
            rows = f"SELECT * REPLACE (ts::TIMESTAMP AS ts) FROM sent LIMIT {count}"
            answer = query(con, f"WITH e AS ({rows}) FROM ({one_shot(QUERIES[name])})")
            seen = contents(folder, sink)[sink == "csv" :]
            assert sorted(map(_values, seen)) == sorted(answer), f"{sink} {name} {seed} {plan}"
    return kills


def _values(row):
    return tuple(row.values() if isinstance(row, dict) else row)


if __name__ == "__main__":
    most = int(sys.argv[1]) if sys.argv[1:] else 30
    for number, (name, sink) in enumerate(itertools.product(QUERIES, SINKS)):
        made = torture(sink, name, number, ({"step": step + 1} for step in range(most)))
        print(f"{name} into {sink}: {made} kills", flush=True)
