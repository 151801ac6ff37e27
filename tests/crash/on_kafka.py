"""Kafka-to-Kafka jobs under kills and broker outages: python -m crash.on_kafka [KILLS]"""

import contextlib
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import support.kafka
from support import UBIK, append, assert_close, in_any_order, refusal, run_rows

import ubik_duck

from . import changing, windowed
from .harness import at_random, run, wait_for


def torture(cluster, kills, *, restart_broker):
    """Rows keep coming between kills, a third of them in transactions that are aborted. Gives the kills made."""
    rng, source, sink, sent = random.Random(kills), cluster.topic(), cluster.topic(), []
    producer = cluster.transactional()

    def send_more():
        for commits in (True, False, True):
            producer.begin_transaction()
            for p in range(4):
                rows = windowed.rows(rng, len(sent), 15, p)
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
        windowed.SQL,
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
    results = cluster.committed(sink)
    assert all(key == {"w": row["w"], "k": row["k"]} for key, row in results)
    assert_close(in_any_order([tuple(row.values()) for _, row in results]), in_any_order(windowed.answer(sent)))
    return made


@contextlib.contextmanager
def following(folder, source, sink):
    """The job's process, and a function that gives its stderr so far."""
    log = Path(folder, "stderr")
    command = [*UBIK, "--from", source, "SELECT v FROM e", "--to", sink, "--checkpoint", "job.duckdb", "--follow"]
    with log.open("w") as stderr, subprocess.Popen(command, cwd=folder, stderr=stderr) as process:
        try:
            yield process, log.read_text
        finally:
            process.kill()


def expect(cluster, sink, values):
    wait_for(lambda: [row["v"] for _, row in cluster.committed(sink)] == values, 40, f"{values} in the sink")


def restart_while_idle(cluster, folder):
    source, sink = cluster.topic(), cluster.topic(partitions=1)
    cluster.send(source, 0, [{"v": 1}])
    with following(folder, cluster.url(source), cluster.url(sink)) as (_, stderr):
        expect(cluster, sink, [1])
        cluster.broker.stop()
        time.sleep(5)
        cluster.broker.start()
        cluster.send(source, 0, [{"v": 2}])
        expect(cluster, sink, [1, 2])
        assert stderr().count(f"{source}: the broker does not answer") == 1, stderr()


def sink_outage(cluster, folder):
    """Rows come from a file, so that there are results to deliver while the broker is down."""
    source, sink = Path(folder, "e.ndjson"), cluster.topic(partitions=1)
    append(source, [{"v": 1}])
    with following(folder, source, cluster.url(sink)) as (process, stderr):
        expect(cluster, sink, [1])
        cluster.broker.stop()
        append(source, [{"v": 2}])
        wait_for(lambda: sink in stderr(), 12, "a warning")
        process.terminate()
        process.wait(5)
    with following(folder, source, cluster.url(sink)) as (_, stderr):
        wait_for(lambda: sink in stderr(), 12, "a warning at the start")
        append(source, [{"v": 3}])
        cluster.broker.start()
        expect(cluster, sink, [1, 2, 3])


def close_during_an_outage(cluster, folder):
    source, sink = cluster.topic(), cluster.topic(partitions=1)
    cluster.send(source, 0, [{"v": 1}])
    options = {"to": cluster.url(sink), "checkpoint": Path(folder, "own.duckdb"), "follow": True}
    with (
        following(folder, cluster.url(source), cluster.url(sink)) as (process, _),
        ubik_duck.stream("SELECT v FROM e", cluster.url(source), **options) as stream,
    ):
        next(batches := iter(stream))
        expect(cluster, sink, [1, 1])
        cluster.broker.stop()
        stream._job.sources[0].committed({"0": 1})  # a commit under way is what closing waits for
        began = time.monotonic()
        process.terminate()
        stream.close()
        batches.close()
        process.wait(5)
        assert time.monotonic() - began < 5
    cluster.broker.start()


def broker_restored_from_a_copy(cluster, folder):
    source, sink, broker = cluster.topic(), cluster.topic(), cluster.broker
    file, copy = Path(folder, "e.ndjson"), Path(folder, "copy")

    def read():
        return run_rows("SELECT v FROM e", cluster.url(source), checkpoint=Path(folder, "reader.duckdb"))

    def write():
        append(file, [{"v": 1}])
        ubik_duck.stream("FROM e", file, to=cluster.url(sink), checkpoint=Path(folder, "writer.duckdb")).run()

    def restart(change):
        broker.stop()
        change()
        broker.start()
        cluster.committed(source)

    cluster.send(source, 0, [{"v": 1}] * 10)
    write()
    restart(lambda: shutil.copytree(broker.data, copy))
    cluster.send(source, 0, [{"v": 2}] * 10)
    write()
    assert len(read()) == 20
    restart(lambda: (shutil.rmtree(broker.data), shutil.move(copy, broker.data)))
    assert "now ends at 10" in refusal("SOURCE_CHANGED", read).message
    assert "no longer has" in refusal("SINK_ERROR", write).message


if __name__ == "__main__":
    with support.kafka.cluster() as running:
        for scene in (restart_while_idle, sink_outage, close_during_an_outage, broker_restored_from_a_copy):
            with tempfile.TemporaryDirectory() as temporary:
                scene(running, temporary)
            print(f"{scene.__name__}: passed", flush=True)
        for name in changing.QUERIES:
            made = changing.torture("kafka", name, 0, at_random(random.Random(name), 8), cluster=running)
            print(f"{name}: its changes arrived once through {made} kills", flush=True)
        count = torture(running, int(sys.argv[1]) if sys.argv[1:] else 100, restart_broker=True)
    print(f"{count} kills and a broker restart gave DuckDB's answer")
