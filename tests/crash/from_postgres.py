"""A job from two PostgreSQL tables into a third, under kills and restarts: python -m crash.from_postgres [--kills N]"""

import argparse
import contextlib
import random
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import psycopg
from support import UBIK

from scripts.postgres_server import Postgres

ACCOUNTS, MONEY = 20_000, 100
SQL = """SELECT region, count(*) AS accounts, sum(balance) AS total, max(length(note)) AS longest
    FROM accounts a JOIN owners o ON o.id = a.owner GROUP BY region"""
TABLES = f"""
    CREATE TABLE owners (id int PRIMARY KEY, region text);
    CREATE TABLE accounts (id int PRIMARY KEY, owner int, balance numeric(12, 2), note text);
    INSERT INTO owners SELECT n, 'r' || n % 5 FROM generate_series(1, 50) n;
    INSERT INTO accounts SELECT n, 1 + n % 50, {MONEY}, '' FROM generate_series(1, {ACCOUNTS}) n;
    CREATE SEQUENCE ids START {ACCOUNTS + 1}"""


def transaction(rng):
    """Return statements that leave the sum of the joined balances as it was, but only all together."""

    def account():
        return f"(SELECT max(id) FROM accounts WHERE id <= {rng.randint(100, ACCOUNTS)})"

    owner, amount, one = rng.randint(1, 50), rng.randint(1, 9), account()
    note = f"(SELECT string_agg(md5(n::text), '') FROM generate_series(1, {rng.randint(200, 400)}) n)"
    pay = f"UPDATE accounts SET balance = balance + {amount} WHERE id = {account()}"
    return rng.choice(
        [
            *[f"UPDATE accounts SET balance = balance - {amount} WHERE id = {one}; {pay}"] * 4,
            f"INSERT INTO accounts VALUES (nextval('ids'), {owner}, -{amount}, {note}); {pay}",
            "UPDATE accounts SET id = nextval('ids') WHERE id = (SELECT max(id) FROM accounts)",
            f"WITH gone AS (DELETE FROM accounts WHERE id = {one} RETURNING balance) "
            "UPDATE accounts SET balance = balance + (TABLE gone) WHERE id = 1",
            f"DELETE FROM owners WHERE id = {owner}; UPDATE accounts SET note = note WHERE owner = {owner}; "
            f"INSERT INTO owners VALUES ({owner}, 'r{rng.randrange(7)}')",
        ]
    )


def keep_doing(server, action, stop):
    while not stop.is_set():
        with contextlib.suppress(psycopg.OperationalError, psycopg.errors.UndefinedTable), server.connect() as con:
            while not stop.wait(0.02):
                action(con)
        time.sleep(0.1)


def trial(server, folder, kills, rng):
    server.run(TABLES)
    stop, totals, writes = threading.Event(), set(), random.Random(rng.random())
    actions = [
        lambda con: con.execute(transaction(writes)),
        lambda con: totals.update(con.execute("SELECT sum(total) FROM regions HAVING count(*) > 0").fetchall()),
    ]
    threads = [threading.Thread(target=keep_doing, args=(server, action, stop), daemon=True) for action in actions]
    command = [*UBIK, SQL, "--emit", "changes", "--checkpoint", folder / "job.duckdb", "--to", server.url("regions")]
    command += (flag for name in ("accounts", "owners") for flag in ("--stream", f"{name}={server.url(name)}"))
    for thread in threads:
        thread.start()
    for kill in range(kills):
        batch_rows = rng.choice([200, 2000, 20_000])
        with subprocess.Popen([*command, "--follow", "--batch-rows", str(batch_rows)], stderr=subprocess.PIPE) as job:
            time.sleep(rng.uniform(0.8, 1.6 if kill < 5 else 3))  # the first ones end within the snapshot
            if kill % 12 == 11:
                rng.choice([server.kill, server.stop])()
                server.start()
                time.sleep(1)
            assert job.poll() is None, job.stderr.read()
            job.kill()
    stop.set()
    for thread in threads:
        thread.join()
    subprocess.run(command, check=True)
    assert sorted(server.run("TABLE regions")) == sorted(server.run(SQL))
    assert totals == {(ACCOUNTS * MONEY,)}, totals
    assert len(server.run("TABLE pg_replication_slots")) == 1
    print(f"{kills} kills and {kills // 12} restarts: the table is PostgreSQL's answer, and its total never changed.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with Postgres(wal_level="logical") as server, tempfile.TemporaryDirectory() as folder:
        trial(server, Path(folder), args.kills, random.Random(args.seed))
