"""A followed join of a growing file and a Kafka topic, killed again and again: python -m crash.joining [KILLS]"""

import itertools
import random
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import support.kafka
from support import append, at, in_any_order, oracle, query

from .harness import SINKS, at_random, contents, run

SQL = """SELECT o.id, p.id AS payment FROM orders o
    LEFT JOIN payments p ON p.k = o.k AND p.ts BETWEEN o.ts AND o.ts + INTERVAL 10 SECOND"""
IN_TIME = """SELECT * REPLACE (ts::TIMESTAMP AS ts) FROM sent_{}
    QUALIFY ts::TIMESTAMP >= max(ts::TIMESTAMP) OVER (PARTITION BY p ORDER BY id) - INTERVAL 2 SECOND"""
PARTITIONS = 4


def torture(cluster, kills):
    """Each stream and partition grows at its own pace, also while the job runs. Gives counts of what was done."""
    rng, topic, producer = random.Random(kills), cluster.topic(partitions=PARTITIONS), cluster.transactional()
    sent, clocks = {"orders": [], "payments": []}, {}

    def rows(name, p, count, step):
        """Some are late. Those of an aborted transaction, which have no step, must be neither joined nor timed."""
        for i in range(count):
            clocks[name, p] = second = clocks.get((name, p), 100) + step * rng.randrange(2)
            second += -rng.choice([0, 0, 0, 1, 2, 3, 30]) if step else 500
            yield at(second, id=len(sent[name]) + i, p=p, k=rng.choice([*range(8), None]))

    def grow(sizes=(0, 0, 3, 20, 60)):
        append(file, more := list(rows("orders", 0, rng.choice(sizes) * 2, 1)))
        sent["orders"] += more
        for commits in (False, True):
            producer.begin_transaction()
            for p in range(PARTITIONS):
                more = list(rows("payments", p, rng.choice(sizes) // 2 if commits else 1, 4 * commits))
                cluster.send(topic, p, more, producer)
                sent["payments"] += more * commits
            (producer.commit_transaction if commits else producer.abort_transaction)(60)

    with tempfile.TemporaryDirectory() as temporary:
        folder, shown, growths = Path(temporary), [], 0
        file = folder / "orders.ndjson"
        args = [SQL, "--stream", f"orders={file}", "--stream", f"payments={cluster.url(topic)}"]
        args += ["--checkpoint", "job.duckdb", "--to", SINKS["ndjson"], "--watermark-delay", "2s"]
        grow([20])
        for plan in at_random(rng, kills):
            follow = [*args, "--follow", "--batch-rows", str(rng.randrange(20, 200))]
            assert run(follow, folder, step=plan.get("step", 0), after=8 * plan.get("after", 0.5), meanwhile=grow)
            before, shown = shown, contents(folder, "ndjson")
            assert shown[: len(before)] == before, "a row was shown and taken back"
            growths += len(shown) > len(before)
        grow([20])
        assert not run(args, folder)
        results = contents(folder, "ndjson")
    assert results[: len(shown)] == shown
    con = oracle()
    for name, each in sent.items():
        con.register(f"sent_{name}", pa.Table.from_pylist(each))
        con.execute(f"CREATE TABLE {name} AS {IN_TIME.format(name)}")
    assert in_any_order([tuple(row.values()) for row in results]) == in_any_order(query(con, SQL))
    return {
        "kills": kills,
        "killed runs that delivered": growths,
        **{name: len(each) for name, each in sent.items()},
        "late": sum(len(each) - len(query(con, f"FROM {name}")) for name, each in sent.items()),
        "results": len(results),
        "unmatched": sum(row["payment"] is None for row in results),
        "delivered before the flush": len(shown),
    }


if __name__ == "__main__":
    with support.kafka.cluster() as running:
        counts = torture(running, int(sys.argv[1]) if sys.argv[1:] else 100)
    print("DuckDB's answer:", ", ".join(itertools.starmap("{}: {}".format, counts.items())))
