"""A Kafka-to-Kafka job that is killed again and again: python -m crash.on_kafka [KILLS]"""

import random
import sys
import tempfile
import time

import kafka_support
import pyarrow as pa
from support import assert_close, at, in_any_order, oracle, query

from .harness import at_random, run

AGGREGATES = "count(*) AS n, sum(v) AS total, median(v) AS middle"
SQL = f"SELECT window_start AS w, k, {AGGREGATES}, list(id) AS ids FROM e GROUP BY k, TUMBLE(ts, INTERVAL 20 SECOND)"
ORACLE = f"""SELECT time_bucket(INTERVAL 20 SECOND, ts)::VARCHAR AS w, k, {AGGREGATES}, list(id ORDER BY p, id)
    FROM (SELECT *, max(ts) OVER (PARTITION BY p ORDER BY id) AS greatest FROM (SELECT * REPLACE (ts::TIMESTAMP AS ts) FROM sent))
    WHERE time_bucket(INTERVAL 20 SECOND, ts) + INTERVAL 20 SECOND > greatest - INTERVAL 2 SECOND GROUP BY ALL"""


def torture(cluster, kills, *, restart_broker):
    """Rows keep coming between kills, a third of them in transactions that are aborted. Gives the kills made."""
    rng, source, sink, sent = random.Random(kills), cluster.topic(), cluster.topic(), []
    producer = cluster.transactional()

    def send_more():
        for commits in (True, False, True):
            producer.begin_transaction()
            for p in range(4):
                ids = range(len(sent), len(sent) + 15)
                rows = [
                    at(100 + i // 4 - rng.choice([0, 0, 1, 30]), id=i, p=p, k=rng.choice("abc"), v=rng.randrange(99))
                    for i in ids
                ]
                cluster.send(source, p, rows, producer)
                sent.extend(rows * commits)
            (producer.commit_transaction if commits else producer.abort_transaction)(60)

    def restart():
        time.sleep(2)
        cluster.broker.stop()
        cluster.broker.start()
        send_more()

    args = [
        "--from",
        cluster.url(source),
        SQL,
        "--to",
        cluster.url(sink),
        "--checkpoint",
        "job.duckdb",
        "--watermark-delay",
        "2s",
    ]
    with tempfile.TemporaryDirectory() as folder:
        made = 0
        while made < kills:
            send_more()
            if restart_broker and made == kills // 2:
                made += run([*args, "--follow"], folder, after=4, meanwhile=restart)
            else:
                plan = next(at_random(rng, 1))
                made += run(
                    [*args, "--follow", "--batch-rows", "20"],
                    folder,
                    step=plan.get("step", 0),
                    after=4 * plan.get("after", 1),
                )
        assert not run(args, folder)
    con = oracle()
    con.register("sent", pa.Table.from_pylist(sent))
    results = cluster.committed(sink)
    assert all(key == {"w": row["w"], "k": row["k"]} for key, row in results)
    expected = [(w, k, n, int(total), *rest) for w, k, n, total, *rest in query(con, ORACLE)]
    assert_close(in_any_order([tuple(row.values()) for _, row in results]), in_any_order(expected))
    return made


if __name__ == "__main__":
    with kafka_support.cluster() as running:
        count = torture(running, int(sys.argv[1]) if sys.argv[1:] else 100, restart_broker=True)
    print(f"{count} kills and a broker restart gave DuckDB's answer")
