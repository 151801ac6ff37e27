"""Writes the fixtures that a format version lacks, and changes none that it has.

cd tests && PYTHONPATH=.. python -m checkpoint.stored.freeze v3

Run it with the release that writes that version. It needs the real Kafka broker, PostgreSQL and Ray.
"""

import contextlib
import gzip
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass, fields, replace
from pathlib import Path
from unittest import mock

import confluent_kafka as kafka
import duckdb
import fastavro
import support.kafka
from support import append, at, calls_of, oracle, thaw
from support.memory_s3 import MemoryS3
from support.postgres import PostgresTable
from support.thaw import (
    ALL,
    BROKER,
    FIRST_RUN,
    FORMATS,
    ORIGIN,
    STOPPED_AFTER,
    finish,
    is_postgres,
    is_topic,
    supply,
    topic_of,
)

import ubik_duck
from scripts import local_ray, postgres_server
from scripts.loopback import program
from ubik_duck.runtime.delivery import Deliverer
from ubik_duck.udaf import registry

DEFAULTS = {
    "sql": "SELECT window_start, s, k, max(i) AS hi, min(i) AS lo FROM e GROUP BY k, s, TUMBLE(ts, INTERVAL 25 SECOND)",
    "source": "e.ndjson",
    "checkpoint": "job.duckdb",
    "watermark_delay": "2s",
    "max_skew": "1h",
    "on_error": "skip",
}
CHAINS = """sumIf(x, b); sumArray([x, x]); avgForEach([y, x]); maxMap(y, s); minTuple({p: x, q: s}); listDistinct(x);
    countResample(x, -4, 4, 3); sumArgMin(y, x); lastArgMax(s, x); maxOrNullIf(x, x > 9); sumOrDefaultMapIf(y, x, b);
    approx_count_distinct(s); approx_count_distinct(y); sum(x * (1::HUGEINT << 90)); sum(x::DECIMAL(20, 2)); avg(ts);
    min(x, 2); arg_max(s, y, 2); list(s ORDER BY y); first(s ORDER BY y); count(DISTINCT s)"""


@dataclass(frozen=True)
class Scene:
    """How a job is stopped. jobs.toml explains the fields."""

    stop: str = "undelivered"
    flushed: bool = False
    provisional: bool = False
    revised: bool = False
    relation: bool = False
    one_run: bool = False
    expired: bool = False
    twin: bool = False
    shards: int = 0
    evolved_from: str = ""
    since: int = 1


class Stopped(BaseException):
    pass


def calls():
    for entry in registry.definitions():
        if not entry.refusal and entry.version is None:
            yield f"{entry.name}({calls_of(entry)[0]})"
    yield from map(str.strip, CHAINS.split(";"))


def values_by_type():
    """For each type, an expression that goes through its values as the column i counts up, and their number."""
    found = {}
    for kind, values in tomllib.loads((FORMATS / "types.toml").read_text()).items():
        cases = " ".join(f"WHEN {i} THEN CAST({value} AS {kind})" for i, value in enumerate(values))
        found[kind] = {"sql": f"CASE i % {len(values)} {cases} END", "distinct": len(values)}
    return found


def jobs():
    counts = (f"approx_count_distinct({each['sql']}) AS c{i}" for i, each in enumerate(values_by_type().values()))
    lists = {
        "every_aggregate": ", ".join(f"{call} AS c{i}" for i, call in enumerate(calls())),
        "a_count_of_every_type": ", ".join(counts),
    }
    for name, entry in tomllib.loads((FORMATS / "jobs.toml").read_text()).items():
        scene = Scene(**{each.name: entry.pop(each.name) for each in fields(Scene) if each.name in entry})
        job = DEFAULTS | entry
        job |= {"flush": None} if scene.provisional else {}
        job["sql"] = job["sql"].format(**lists)
        yield name, job, scene
        if scene.twin:
            yield f"{name}_changes", job | {"emit": "changes"}, replace(scene, flushed=False)


def events(rng):
    """Some are late and one is broken. The last before the stop is so far ahead that max_skew holds it."""
    for i in range(ALL):
        second = 80_000 if i == STOPPED_AFTER - 1 else 100 + i - 50 * (i % 17 == 16)
        values = {"x": rng.choice([None, *range(-4, 5)]), "y": round(rng.random(), 3), "b": rng.random() < 0.7}
        yield "{broken" if i == 20 else at(second, i=i, k=rng.choice("ab"), s=rng.choice("pqrs"), **values)


def write_sources(home):
    if not (home / "events.ndjson").exists():
        append(home / "events.ndjson", events(random.Random(1)))
    if (home / "orderly.ndjson").exists():
        return
    # Which rows are late would depend on the order in which a topic's partitions are read.
    lines = (home / "events.ndjson").read_text().splitlines()
    orderly = [json.loads(line) | at(100 + i) for i, line in enumerate(lines) if line != "{broken"]
    rows = oracle().read_json(append(home / "orderly.ndjson", orderly))
    rows.write_csv(str(home / "events.csv"))
    (home / "parts").mkdir()
    for start, end in ((0, FIRST_RUN), (FIRST_RUN, ALL)):
        rows.filter(f"i >= {start} AND i < {end}").write_parquet(str(home / "parts" / f"{start:02}.parquet"))


def write_avro(home):
    if (home / "avro").exists():
        return
    kinds = {"ts": {"type": "long", "logicalType": "local-timestamp-micros"}, "i": "long", "k": "string", "y": "double"}
    schema = {"type": "record", "name": "event", "fields": [{"name": name, "type": kinds[name]} for name in kinds]}
    (home / "avro").mkdir()
    for part in (home / "parts").iterdir():
        rows = oracle().sql(f"SELECT epoch_us(ts) AS ts, i, k, y FROM '{part}'").to_arrow_table().to_pylist()
        with open(home / "avro" / f"{part.stem}.avro", "wb") as file:
            fastavro.writer(file, schema, rows, sync_interval=150, sync_marker=b"0123456789abcdef")


def on_server(job, server):
    """Return the job with new topics, or a new PostgreSQL schema, in place of the stored addresses."""
    if is_postgres(job.get("to")):
        return job | {"to": PostgresTable(server).to}
    return job | {end: server.url(server.topic()) for end in ("source", "to") if is_topic(job.get(end))}


def interrupt(job, scene, server):
    if scene.relation or scene.stop == "finished":
        finish(job, server, relation=scene.relation)
        return
    step = "_deliver" if scene.stop in ("undelivered", "staged") and job.get("to") else "_acknowledge"
    step += "_cut" if scene.stop == "cut" else ""
    passing = [getattr(Deliverer, step)] if scene.stop == "staged" else []

    def stop_or_pass(*args, **kwargs):
        if not passing:
            raise Stopped
        return passing.pop()(*args, **kwargs)

    with (
        mock.patch.object(Deliverer, step, autospec=True, side_effect=stop_or_pass) as stop,
        contextlib.suppress(Stopped),
        ubik_duck.stream(**job) as stream,
    ):
        list(stream)
    assert stop.call_count == 1 + (scene.stop == "staged") or not job.get("to")
    if scene.stop == "torn":
        os.truncate(job["to"], os.path.getsize(job["to"]) - 100)


def write_job(version, name, job, scene, server):
    """Gives the number of rows that have been handed to a caller for good."""
    live = on_server(job, server) | ({} if scene.relation or scene.provisional else {"flush": scene.flushed})
    if scene.shards:
        live |= {"executor": "ray", "shards": scene.shards}
    first, given, start = live, [], 0
    if scene.evolved_from:
        first, live = live | {"sql": scene.evolved_from}, live | {"evolve": True}
    ORIGIN.mkdir()
    try:
        with contextlib.chdir(ORIGIN):
            if not scene.one_run:
                supply(version, live["source"], ORIGIN, server, end=FIRST_RUN)
                given, start = finish(first, server, relation=scene.relation)["rows"], FIRST_RUN
            supply(version, live["source"], ORIGIN, server, start=start, end=STOPPED_AFTER)
            interrupt(live, scene, server)
            pack(version, job, live, scene, server)
        shutil.copytree(ORIGIN, FORMATS / version / name, ignore=shutil.ignore_patterns(job["source"], "*.duckdb"))
    finally:
        shutil.rmtree(ORIGIN)
    return 0 if job.get("to") or scene.relation else len(given)


def pack(version, job, live, scene, server):
    with duckdb.connect("job.duckdb") as con:
        ((written,),) = con.sql("SELECT format_version FROM job.ubik.job").fetchall()
        assert f"v{written}" == version, f"this release writes version {written}"
        for url in (job.get(end) for end in ("source", "to") if is_topic(job.get(end))):
            assert url.startswith(BROKER)
            real = live["source" if url == job["source"] else "to"]
            thaw.move(con, real, url)
            messages, groups = messages_of(topic_of(real), server), groups_of(topic_of(real), server)
            write_json(Path("topic.json"), {"groups": {} if scene.expired else groups, "messages": messages})
        if is_postgres(job.get("to")):
            thaw.move(con, thaw.without_password(live["to"]), job["to"])
            dumped = dump(thaw.schema_of(live["to"]), server)
            Path("postgres.sql.gz").write_bytes(gzip.compress(dumped.encode(), mtime=0))
    write_json(Path("job.json"), job)
    for path in Path().rglob("*.duckdb"):
        path.with_suffix(".duckdb.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))


def dump(schema, server):
    """Return the statements that make and fill a PostgreSQL schema's tables, under the stored schema's name."""
    flags = ["--no-owner", "--rows-per-insert=1000", f"--table={schema}.*"]
    text = subprocess.check_output([program("pg_dump"), *flags, server.url()], text=True)
    lines = (line for line in text.splitlines() if line and not line.startswith(("--", "\\", "SET ", "SELECT ")))
    return "\n".join(lines).replace(schema, thaw.SCHEMA)


def messages_of(topic, server):
    settings = server.settings | {"group.id": "freeze", "enable.partition.eof": True, "enable.auto.commit": False}
    found = []
    with contextlib.closing(kafka.Consumer(settings)) as consumer:
        for partition in range(4):
            consumer.assign([kafka.TopicPartition(topic, partition, 0)])
            while not (message := consumer.poll(30)).error():
                key, headers = message.key(), {name: value.decode() for name, value in message.headers() or ()}
                value = message.value().decode()
                found.append({"partition": partition, "key": key and key.decode(), "value": value, "headers": headers})
    return found


def groups_of(topic, server):
    found = {}
    for group in (each.group_id for each in server.admin.list_consumer_groups().result().valid):
        asked = server.admin.list_consumer_group_offsets([kafka.ConsumerGroupTopicPartitions(group)])
        offsets = [[at.partition, at.offset] for at in asked[group].result().topic_partitions if at.topic == topic]
        if offsets:
            found[group] = offsets
    return found


def unbroken(version, job, scene, server, end=ALL):
    job = on_server(job, server) | ({} if end == ALL else {"flush": scene.flushed})
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        supply(version, job["source"], Path(folder), server, end=end)
        return finish(job, server, relation=scene.relation)


def write_expected(version, name, scene, given, server):
    job = thaw.arguments(version, name)
    outcome = unbroken(version, job, scene, server)
    if scene.revised:
        first, second = (unbroken(version, job, scene, server, end)["rows"] for end in (FIRST_RUN, STOPPED_AFTER))
        news = [row for row in second if row not in first] + [row for row in outcome["rows"] if row not in second]
        outcome["rows"] = first + news
    outcome["rows"] = outcome["rows"][given:]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        thaw.thaw(version, name, folder, server)
        with duckdb.connect(Path(folder, "job.duckdb")) as con:
            counts = "(progress ->> '$.streams.*.counts.rows_in')::INTEGER[]"
            ((read,),) = con.sql(f"SELECT {counts} FROM job.ubik.job").fetchall()
        if scene.evolved_from:  # no unbroken run has its NULLs
            outcome = finish(job)
    assert outcome["rows"] and 0 < max(read) < 90, (name, read)
    stored = {"stopped_after": sum(read), "relation": scene.relation, "outcome": outcome}
    write_json(FORMATS / version / "expected" / f"{name}.json", stored)


def write_json(path, value):
    """With a line for each member of a list."""

    def laid_out(item, indent):
        inner = indent + " "
        if isinstance(item, dict) and item:
            members = (f"{inner}{json.dumps(name)}: {laid_out(each, inner)}" for name, each in item.items())
            return "{\n" + ",\n".join(members) + f"\n{indent}}}"
        if isinstance(item, list) and item:
            return "[\n" + ",\n".join(inner + json.dumps(each) for each in item) + f"\n{indent}]"
        return json.dumps(item)

    path.write_text(laid_out(value, "") + "\n")


def write_states(home):
    states = [call for call in calls() if not any(word in call for word in ("ORDER BY", "DISTINCT", "VARIANT"))]
    columns = ", ".join(f'{call.replace("(", "State(", 1)} AS "{call}"' for call in states)
    with tempfile.TemporaryDirectory() as folder:
        supply(home.name, "e.ndjson", Path(folder), None, end=STOPPED_AFTER)
        stream = ubik_duck.stream(f"SELECT k, {columns} FROM e GROUP BY k", f"{folder}/e.ndjson", on_error="skip")
        stream.relation(duckdb.connect()).write_parquet(str(home / "states.parquet"), compression="zstd")


def write_hyperloglogs(home):
    types = values_by_type()
    states = ", ".join(f"approx_count_distinctState({each['sql']}) AS c{i}" for i, each in enumerate(types.values()))
    stream = ubik_duck.stream(f"SELECT {states} FROM e", home / "orderly.ndjson")
    stream.relation(duckdb.connect()).write_parquet(str(home / "hyperloglogs.parquet"), compression="zstd")
    write_json(home / "hyperloglogs.json", types)


@contextlib.contextmanager
def started(kind):
    """Run the server that `thaw.server_for` names."""
    if kind == "cluster":
        with support.kafka.cluster() as cluster:
            assert cluster.broker, "the stand-in for Kafka does not keep a transaction's offsets"
            yield cluster
    elif kind == "postgres":
        with postgres_server.Postgres() as postgres:
            yield postgres
    else:
        with MemoryS3() as s3, mock.patch.dict(os.environ, s3.environment):
            yield s3
            s3.shutdown()


def freeze(version):
    home = FORMATS / version
    (home / "expected").mkdir(parents=True, exist_ok=True)
    write_sources(home)
    write_avro(home)
    known = (each for each in jobs() if each[2].since <= int(version.removeprefix("v")))
    missing = [each for each in known if not (home / "expected" / f"{each[0]}.json").exists()]
    with contextlib.ExitStack() as stack:
        servers = {None: None}
        for name, job, scene in missing:
            if (kind := thaw.server_for(name)) not in servers:
                servers[kind] = stack.enter_context(started(kind))
            server = servers[kind]
            with local_ray.start() if scene.shards else contextlib.nullcontext():
                given = 0 if (home / name).exists() else write_job(version, name, job, scene, server)
            write_expected(version, name, scene, given, server)
            print(name, flush=True)
    if not (home / "states.parquet").exists():
        write_states(home)
    if not (home / "hyperloglogs.parquet").exists():
        write_hyperloglogs(home)


if __name__ == "__main__":
    print("Freezing with", ubik_duck.__file__)
    freeze(sys.argv[1])
