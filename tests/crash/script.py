"""A script with PostgreSQL and Kafka sinks, under kills and an outage: python -m crash.script [--kills N]"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import support.kafka
from support import append, at, in_any_order, oracle, query
from support.postgres import PostgresTable

import ubik_duck
from scripts import postgres_server
from ubik_duck.api.inspection import describe_job

from .harness import run, wait_for

STATEMENTS = """
CREATE MACRO net(amount) AS amount * 4;
CREATE VIEW paid AS SELECT ts, id, shop, net(v) AS net FROM e WHERE v > 0;
CREATE TABLE minutes AS SELECT {start} AS w, shop, sum(net)::BIGINT AS net FROM paid GROUP BY shop, {window};
CREATE TABLE best AS SELECT shop, sum(net)::BIGINT AS net FROM minutes GROUP BY shop ORDER BY net DESC, shop LIMIT 10;
"""
ADDED = "CREATE TABLE peaks AS SELECT shop, max(net) AS most FROM minutes GROUP BY shop;"
LARGE = "SELECT id, shop FROM paid WHERE net > 300"
BUCKET = "time_bucket(INTERVAL 1 MINUTE, ts::TIMESTAMP)"


class Trial:
    def __init__(self, folder, postgres, cluster, seed):
        self.folder, self.postgres, self.cluster, self.rng, self.sent = (
            folder,
            postgres,
            cluster,
            random.Random(seed),
            [],
        )
        self.tables, self.topic = {name: PostgresTable(postgres) for name in ("minutes", "best")}, cluster.topic()
        copies = [
            f"COPY {name} TO '{each.to.replace(f':{postgres_server.PASSWORD}', '')}';"
            for name, each in self.tables.items()
        ]
        copies.append(f"COPY ({LARGE}) TO '{cluster.url(self.topic)}' (to_key ['id']);")
        self.script = STATEMENTS.format(start="window_start", window="TUMBLE(ts, INTERVAL 1 MINUTE)") + "\n".join(
            copies
        )
        self.con = ubik_duck.connect()

    def run(self, *flags, rows=80, **kill):
        numbers, rng = range(len(self.sent), len(self.sent) + rows), self.rng
        self.sent += (new := [at(i, id=i, shop=f"s{rng.randrange(15)}", v=rng.randrange(100)) for i in numbers])
        append(self.folder / "e.ndjson", new)
        args = [self.script, "--from", "e.ndjson", "--checkpoint", "job.duckdb", "--watermark-delay", "2s", *flags]
        return run(args, self.folder, **kill)

    def kill_at_random(self):
        rng = self.rng
        plans = [
            {"after": rng.uniform(0, 1)},
            {"delivering_seconds": rng.uniform(0, 0.6)},
            {"delivering_seconds": 1, "step": rng.randrange(1, 30)},
        ]
        assert self.run("--follow", "--batch-rows", "40", **rng.choice(plans))
        self.check_tables()

    def answers(self, count=None):
        con = oracle()
        con.register("e", pa.Table.from_pylist(self.sent[:count]))
        return con.execute(STATEMENTS.format(start=BUCKET, window=BUCKET) + ADDED)

    def check_tables(self):
        """The tables are the answer for the rows of one commit."""
        checkpoint = self.folder / "job.duckdb"
        if checkpoint.exists() and (count := describe_job(checkpoint)["rows_in"]):
            for name in ("minutes", "best", *["peaks"] * (ADDED in self.script)):
                got = query(self.con, f"FROM ubik_view('{checkpoint}', '{name}')")
                assert in_any_order(got) == in_any_order(query(self.answers(count), f"FROM {name}")), name

    def has_all_messages(self):
        got = sorted(tuple(row.values()) for _, row in self.cluster.committed(self.topic))
        return got == sorted(query(self.answers(), LARGE))

    def outage(self):
        """The topic gets all its rows while PostgreSQL is down."""
        self.postgres.kill()
        try:
            self.run("--follow", after=0, meanwhile=lambda: wait_for(self.has_all_messages, 60, "the topic has all"))
        finally:
            self.postgres.start()

    def finish(self, *flags, rows=80):
        assert not self.run(*flags, rows=rows)
        self.check_tables()
        for name, table in self.tables.items():
            assert in_any_order(table.rows()) == in_any_order(query(self.answers(), f"FROM {name}")), name
        wait_for(self.has_all_messages, 10, "the topic has all")
        return describe_job(self.folder / "job.duckdb")["results"]


def trial(folder, postgres, cluster, kills, seed=0):
    each = Trial(folder, postgres, cluster, seed)
    for number in range(kills):
        each.kill_at_random()
        if number == kills // 2:
            each.outage()
    before = each.finish()
    each.script += ADDED
    after = each.finish("--evolve", rows=0)
    assert {name: after[name] for name in before} == before
    each.finish()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=100)
    kills, began = parser.parse_args().kills, time.monotonic()
    os.environ["PGPASSWORD"] = postgres_server.PASSWORD
    with (
        tempfile.TemporaryDirectory() as folder,
        postgres_server.Postgres() as postgres,
        support.kafka.cluster() as cluster,
    ):
        trial(Path(folder), postgres, cluster, kills)
    print(f"{kills} kills and an outage: each result is DuckDB's ({time.monotonic() - began:.0f} s)")
