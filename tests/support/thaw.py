"""Puts a stored job back to work. It uses only the public API, plain DuckDB and the servers' own clients."""

import contextlib
import gzip
import hashlib
import json
import re
import shutil
from pathlib import Path

import confluent_kafka as kafka
import duckdb
from deltalake import DeltaTable

import ubik_duck
from support import ROOT, oracle, read_ndjson
from support.postgres import PostgresTable

FORMATS = ROOT / "tests" / "checkpoint" / "stored"
VERSIONS = sorted(path.name for path in FORMATS.glob("v*"))
# A checkpoint records absolute paths and addresses. Every stored one has these.
ORIGIN = Path("/tmp/ubik-fixture")
BROKER = "kafka://broker/"
SCHEMA = "ubik_fixture"
# Events are read in a first run, in a second that is stopped, and after the thaw.
FIRST_RUN, STOPPED_AFTER, ALL = 30, 60, 100
SERVERS = {"kafka": "cluster", "postgres": "postgres", "s3": "memory_s3"}


def names(version):
    return sorted(path.parent.name for path in (FORMATS / version).glob("*/job.json"))


def server_for(name):
    """Return the name of the pytest fixture that gives the server which a job needs, or None."""
    return next((SERVERS[word] for word in name.split("_") if word in SERVERS), None)


def arguments(version, name):
    """Return a job's arguments. It flushes unless it says otherwise, as was the default up to version 2."""
    stored = json.loads((FORMATS / version / name / "job.json").read_text())
    return {"source": "e.ndjson", "checkpoint": "job.duckdb", "flush": True} | stored


def expected(version, name):
    """`outcome` is what `finish` must give, `stopped_after` the rows read, and `relation` how the job is read."""
    return json.loads((FORMATS / version / "expected" / f"{name}.json").read_text())


def thaw(version, name, folder, server=None):
    """Fills `folder` with the stopped job and all its source, and gives the arguments of `ubik_duck.stream`.

    Paths in them are relative to `folder`. `server` is the one that `server_for` names.
    """
    folder = Path(shutil.copytree(FORMATS / version / name, folder, dirs_exist_ok=True)).resolve()
    for packed in folder.rglob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
        packed.unlink()
    job, moves = arguments(version, name), {str(ORIGIN): str(folder)}
    for end in ("source", "to"):
        if is_topic(url := job.get(end)):
            job[end] = moves[url] = _restore_topic(json.loads((folder / "topic.json").read_text()), server)
    if is_postgres(url := job.get("to")):
        table = PostgresTable(server)
        table.run((folder / "postgres.sql").read_text().replace(SCHEMA, table.schema))
        job["to"], moves[url] = table.to, without_password(table.to)
    supply(version, job["source"], folder, server, start=STOPPED_AFTER)
    with duckdb.connect(folder / "job.duckdb") as con:
        con.execute("BEGIN").fetchall()
        for old, new in moves.items():
            move(con, old, new)
        no_topic_id = """regexp_replace(progress, '"topic_id": "[^"]*"', '"topic_id": null')"""
        con.execute(f"UPDATE job.ubik.job SET progress = {no_topic_id}; COMMIT").fetchall()
    return job


def move(con, old, new):
    moved = "UPDATE job.ubik.job SET job = replace(job, $1, $2), progress = replace(progress, $1, $2)"
    con.execute(moved, [old, new]).fetchall()
    if con.sql("FROM duckdb_tables() WHERE table_name = 'positions'").fetchall():
        con.execute("UPDATE job.ubik.positions SET entries = replace(entries, $1, $2)", [old, new]).fetchall()


def is_topic(place):
    return bool(place and place.startswith("kafka://"))


def is_postgres(place):
    return bool(place and place.startswith("postgresql://"))


def without_password(url):
    return re.sub(":[^:@/]*@", "@", url)


def schema_of(url):
    return url.partition("?table=")[2].partition(".")[0]


def topic_of(url):
    return url.rpartition("/")[2]


def _restore_topic(stored, server):
    topic = server.topic()
    for partition in range(4):
        for message in (each for each in stored["messages"] if each["partition"] == partition):
            server.producer.produce(topic, **message)
        assert server.producer.flush(60) == 0
    for group, offsets in stored["groups"].items():
        with contextlib.closing(kafka.Consumer(server.settings | {"group.id": group})) as consumer:
            consumer.commit(offsets=[kafka.TopicPartition(topic, *pair) for pair in offsets], asynchronous=False)
    return server.url(topic)


def supply(version, source, folder, server, *, start=0, end=ALL):
    """Makes the source hold the events before `end`. A topic has those before `start` already."""
    home = FORMATS / version
    if is_topic(source):
        events = [event for event in read_ndjson(home / "orderly.ndjson") if start <= event["i"] < end]
        for partition in range(4):
            server.send(topic_of(source), partition, [event for event in events if event["i"] % 4 == partition])
    elif source == "lines":
        (folder / source).mkdir(exist_ok=True)
        for number, line in enumerate((home / "events.ndjson").read_bytes().splitlines(keepends=True)[:end]):
            if not (path := folder / source / f"{number:02}.ndjson").exists():
                path.write_bytes(line)
    elif source.startswith("s3://"):
        lines = (home / "events.ndjson").read_bytes().splitlines(keepends=True)
        server.objects.clear()
        for first, after in ((0, FIRST_RUN), (FIRST_RUN, ALL)):
            if first < end:
                server.put(f"in/{first:02}.ndjson", b"".join(lines[first:after]))
    elif source in ("parts", "avro"):
        (folder / source).mkdir(exist_ok=True)
        for part in (home / source).iterdir():
            if int(part.stem) < end and not (folder / source / part.name).exists():
                shutil.copy(part, folder / source)
    else:
        stored = home / f"events{Path(source).suffix}"
        header = 1 if stored.suffix == ".csv" else 0
        (folder / source).write_bytes(b"".join(stored.read_bytes().splitlines(keepends=True)[: header + end]))


def finish(job, server=None, *, relation=False, stopped_after=None):
    """Runs the job to its end in the current folder. Gives its rows, rejects and counts, as JSON holds them."""
    if relation:
        options = {name: value for name, value in job.items() if name not in ("sql", "source")}
        call = ", ".join(["$sql", "$source", *(f"{name} := ${name}" for name in options)])
        with ubik_duck.connect() as con:
            return _as_json({"rows": con.sql(f"FROM ubik_stream({call})", params=job).to_arrow_table().to_pylist()})
    with ubik_duck.stream(**job) as stream:
        assert stopped_after in (None, stream.stats.rows_in), f"it resumes after {stream.stats.rows_in} rows"
        if job.get("to"):
            stream.run()
        outcome = {"rows": _in_sink(job["to"], server) if job.get("to") else stream.rows()}
    outcome["counts"] = {name: stream.stats[name] for name in ("rows_in", "late", "future", "bad_row")}
    if job.get("rejects"):
        rejects = read_ndjson(job["rejects"])
        outcome["rejects"] = sorted((row["reason"], row["position"].split()[-1], row["raw"]) for row in rejects)
    return _as_json(outcome)


def _in_sink(to, server):
    if to.endswith(".ndjson"):
        return read_ndjson(to)
    if to.endswith(".csv"):
        return Path(to).read_text().splitlines()
    if is_topic(to):
        return sorted(server.committed(topic_of(to)), key=json.dumps)
    if to.startswith("parquet://"):
        with oracle() as con:
            return con.sql("FROM 'out/**/*.parquet'").to_arrow_table().to_pylist()
    if to.startswith("delta://"):
        with oracle() as con:
            return con.read_parquet(DeltaTable("out").file_uris()).order("ALL").to_arrow_table().to_pylist()
    if is_postgres(to):
        return _digested(sorted(server.run(f"TABLE {schema_of(to)}.out"), key=repr))
    with duckdb.connect(to.split("/")[2]) as con:
        return _digested(con.sql("FROM results ORDER BY ALL").to_arrow_table().to_pylist())


def _digested(rows):
    """Return the rows, or their count and digest if they are too many to store."""
    if len(rows) <= 1000:
        return rows
    return [{"count": len(rows), "sha256": hashlib.sha256(json.dumps(rows).encode()).hexdigest()}]


def _as_json(value):
    return json.loads(json.dumps(value, default=str))
