"""Followed jobs between real servers, under kills and restarts: python -m crash.on_servers [--kills N] [SCENARIO...]"""

import argparse
import collections
import contextlib
import functools
import os
import random
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import support.kafka
from support import assert_close, in_any_order, oracle, query

from scripts import postgres_server, s3_server, schema_registry

from . import ends, windowed
from .harness import run, wait_for

ROWS_A_TIME = 120
OUTAGE_SECONDS = 4


class Windows:
    args = (windowed.SQL, "--watermark-delay", "2s")
    columns = "w, k, n, total, middle, ids"
    answer = staticmethod(windowed.answer)

    def comparable(self, rows):
        return in_any_order((str(w.replace(tzinfo=None)), k, n, int(total), *rest) for w, k, n, total, *rest in rows)

    def newest(self, shown):
        return max((max(ids) for *_, ids in shown), default=-1)

    def due(self, shown, before, sent):
        """A window that has been shown stays, once, and is final."""
        windows = {row[:2] for row in (*before, *shown)}
        return [row for row in self.answer(sent) if row[:2] in windows]


class Totals:
    sql = "SELECT v, count(*) AS n, max(id) AS newest FROM e GROUP BY v"
    args = (sql, "--emit", "changes")
    comparable = staticmethod(in_any_order)

    def answer(self, sent):
        if not sent:
            return []
        con = oracle()
        con.register("e", pa.Table.from_pylist(sent))
        return query(con, self.sql)

    def newest(self, shown):
        return max((newest for *_, newest in shown), default=-1)

    def due(self, shown, before, sent):
        """The table is the result of the rows up to some point, which never moves back."""
        return self.answer(sent[: max(sum(n for _, n, _ in rows) for rows in (before, shown))])


# Each is given a function from a name to that server, and gives a source, a query and a sink.
SCENARIOS = {
    "avro-to-postgres": lambda get, rng, folder: (
        ends.AvroSource(rng, get("cluster"), get("apicurio")),
        Windows(),
        ends.PostgresSink(get("postgres")),
    ),
    "s3-to-delta": lambda get, rng, folder: (ends.S3Source(rng, get("s3")), Windows(), ends.DeltaSink(None, get("s3"))),
    "s3-to-changing-delta": lambda get, rng, folder: (
        ends.S3Source(rng, get("s3")),
        Totals(),
        ends.DeltaSink(folder / "out"),
    ),
    "protobuf-to-avro": lambda get, rng, folder: (
        ends.ProtobufSource(rng, get("cluster"), get("apicurio")),
        Windows(),
        ends.AvroSink(get("cluster"), get("apicurio")),
    ),
    "s3-to-partitions": lambda get, rng, folder: (
        ends.S3Source(rng, get("s3")),
        Windows(),
        ends.PartitionedSink(get("s3"), Windows.columns),
    ),
}


class Trial:
    """Rows keep coming between kills. After each, the sink must hold what DuckDB says that it may."""

    def __init__(self, scenario, get, folder, seed):
        self._rng, self._folder = random.Random(seed), folder
        self._source, self._query, self._sink = SCENARIOS[scenario](get, self._rng, folder)
        self._args = [*self._query.args, *self._source.args, *self._sink.args, "--checkpoint", "job.duckdb"]
        self._sent, self._shown = [], []
        self.servers = list(dict.fromkeys([*self._source.servers, *self._sink.servers]))
        self.counts = collections.Counter()

    def kill_at_random(self):
        """Most instants are counted from the first delivery, or they would nearly all fall while the job starts."""
        rng = self._rng
        plans = [
            {"after": rng.uniform(0, 2)},
            {"delivering_seconds": rng.uniform(0, 0.1)},
            {"delivering_seconds": rng.uniform(0, 1)},
            {"delivering_seconds": 1, "step": rng.randrange(1, 12)},
        ]
        self._kill(**rng.choice(plans))

    def kill_after_restart(self, server):
        """The run that meets the outage has to deliver again."""

        def restart():
            self._await_results()
            self._grow()
            time.sleep(self._rng.uniform(0, 0.2))
            server.kill()
            try:
                if server is not self._source.store:
                    self._grow()
                time.sleep(OUTAGE_SECONDS)
            finally:
                server.start()
            self._await_results()

        self._kill(after=0, meanwhile=restart)
        self.counts["server restarts"] += 1

    def finish(self):
        self._grow()
        self.counts["results before the last run"] = len(self._shown)
        assert not run(self._args, self._folder)
        assert_close(results := self._results(), in_any_order(self._query.answer(self._sent)))
        self.counts.update({"rows": len(self._sent), "results": len(results)})

    def _kill(self, **plan):
        self._grow()
        args = [*self._args, "--follow", "--batch-rows", str(self._rng.randrange(10, 40))]
        assert run(args, self._folder, **{"after": 60} | plan), "a followed job has ended"
        before, self._shown = self._shown, self._results()
        assert_close(self._shown, in_any_order(self._query.due(self._shown, before, self._sent)))
        self.counts.update({"kills": 1, "killed runs that delivered": int(self._shown != before)})

    def _grow(self):
        for p in range(partitions := self._source.partitions):
            rows = windowed.rows(self._rng, len(self._sent), ROWS_A_TIME // partitions, p)
            self._source.send(p, rows)
            self._sent += rows

    def _results(self):
        return self._query.comparable(self._sink.rows())

    def _await_results(self):
        """Those of rows that are sent now, which no backlog can stand in for."""
        first = len(self._sent)
        self._grow()
        self._grow()
        wait_for(lambda: self._query.newest(self._results()) >= first, 120, "new results")


def torture(scenario, get, kills, seed=0, *, restarts=True):
    """Each server is restarted once, under a running job. Gives counts of what was done."""
    with tempfile.TemporaryDirectory() as temporary:
        trial = Trial(scenario, get, Path(temporary), seed)
        servers = trial.servers if restarts else []
        restarted_at = {kills * number // (len(servers) + 1): server for number, server in enumerate(servers, 1)}
        for number in range(kills):
            if server := restarted_at.get(number):
                trial.kill_after_restart(server)
            else:
                trial.kill_at_random()
        trial.finish()
    return trial.counts


def _start(stack, name):
    kinds = {
        "cluster": support.kafka.cluster,
        "apicurio": schema_registry.Registry,
        "postgres": postgres_server.Postgres,
        "s3": s3_server.S3,
    }
    server = stack.enter_context(kinds[name]())
    if name == "s3":
        os.environ.update(server.environment)
    return server


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m crash.on_servers", description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=", ".join(SCENARIOS))
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        get = functools.cache(functools.partial(_start, stack))
        for scenario in args.scenarios or SCENARIOS:
            counts = torture(scenario, get, args.kills, args.seed)
            print(
                f"{scenario} gave DuckDB's answer:", ", ".join(f"{n} {what}" for what, n in counts.items()), flush=True
            )
