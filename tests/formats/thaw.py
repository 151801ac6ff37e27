"""Puts a stored job back to work. It uses only the public API, plain DuckDB and a plain Kafka client."""

import contextlib
import gzip
import json
import shutil
from pathlib import Path

import confluent_kafka as kafka
import duckdb
from deltalake import DeltaTable
from support import oracle, read_ndjson

import ubik_duck

FORMATS = Path(__file__).resolve().parent
VERSIONS = sorted(path.name for path in FORMATS.glob("v*"))
# A checkpoint records absolute paths and addresses. Every stored one has these.
ORIGIN = Path("/tmp/ubik-fixture")
BROKER = "kafka://broker/"


def names(version):
    return sorted(path.parent.name for path in (FORMATS / version).glob("*/job.json"))


def arguments(version, name):
    stored = json.loads((FORMATS / version / name / "job.json").read_text())
    return {"source": "e.ndjson", "checkpoint": "job.duckdb"} | stored


def expected(version, name):
    """`outcome` is what `finish` must give, `stopped_after` the rows read, and `relation` how the job is read."""
    return json.loads((FORMATS / version / "expected" / f"{name}.json").read_text())


def thaw(version, name, folder, cluster=None):
    """Fills `folder` with the stopped job and all its source, and gives the arguments of `ubik_duck.stream`.

    Paths in them are relative to `folder`. A job with "kafka" in its name needs a `kafka_support.cluster`.
    """
    folder = Path(shutil.copytree(FORMATS / version / name, folder, dirs_exist_ok=True)).resolve()
    for packed in folder.rglob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
        packed.unlink()
    job, moves = arguments(version, name), {str(ORIGIN): str(folder)}
    for end in ("source", "to"):
        if is_topic(url := job.get(end)):
            job[end] = moves[url] = _restore_topic(json.loads((folder / "topic.json").read_text()), cluster)
    supply(version, job["source"], folder, cluster, start=60)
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


def topic_of(url):
    return url.rpartition("/")[2]


def _restore_topic(stored, cluster):
    topic = cluster.topic()
    for partition in range(4):
        for message in (each for each in stored["messages"] if each["partition"] == partition):
            cluster.producer.produce(topic, **message)
        assert cluster.producer.flush(60) == 0
    for group, offsets in stored["groups"].items():
        with contextlib.closing(kafka.Consumer(cluster.settings | {"group.id": group})) as consumer:
            consumer.commit(offsets=[kafka.TopicPartition(topic, *pair) for pair in offsets], asynchronous=False)
    return cluster.url(topic)


def supply(version, source, folder, cluster, *, start=0, end=100):
    """Makes the source hold the events before `end`. A topic has those before `start` already."""
    home = FORMATS / version
    if is_topic(source):
        events = [event for event in read_ndjson(home / "orderly.ndjson") if start <= event["i"] < end]
        for partition in range(4):
            cluster.send(topic_of(source), partition, [event for event in events if event["i"] % 4 == partition])
    elif source == "lines":
        (folder / source).mkdir(exist_ok=True)
        for number, line in enumerate((home / "events.ndjson").read_bytes().splitlines(keepends=True)[:end]):
            if not (path := folder / source / f"{number:02}.ndjson").exists():
                path.write_bytes(line)
    elif source == "parts":
        (folder / source).mkdir(exist_ok=True)
        for part in (home / source).iterdir():
            if int(part.stem) < end and not (folder / source / part.name).exists():
                shutil.copy(part, folder / source)
    else:
        stored = home / f"events{Path(source).suffix}"
        header = 1 if stored.suffix == ".csv" else 0
        (folder / source).write_bytes(b"".join(stored.read_bytes().splitlines(keepends=True)[: header + end]))


def finish(job, cluster=None, *, relation=False, stopped_after=None):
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
        outcome = {"rows": _in_sink(job["to"], cluster) if job.get("to") else stream.rows()}
    outcome["counts"] = {name: stream.stats[name] for name in ("rows_in", "late", "future", "bad_row")}
    if job.get("rejects"):
        rejects = read_ndjson(job["rejects"])
        outcome["rejects"] = sorted((row["reason"], row["position"].split()[-1], row["raw"]) for row in rejects)
    return _as_json(outcome)


def _in_sink(to, cluster):
    if to.endswith(".ndjson"):
        return read_ndjson(to)
    if to.endswith(".csv"):
        return Path(to).read_text().splitlines()
    if is_topic(to):
        return sorted(cluster.committed(topic_of(to)), key=json.dumps)
    if to.startswith("parquet://"):
        with oracle() as con:
            return con.sql("FROM 'out/**/*.parquet'").to_arrow_table().to_pylist()
    if to.startswith("delta://"):
        with oracle() as con:
            return con.read_parquet(DeltaTable("out").file_uris()).order("ALL").to_arrow_table().to_pylist()
    with duckdb.connect(to.split("/")[2]) as con:
        return con.sql("FROM results ORDER BY ALL").to_arrow_table().to_pylist()


def _as_json(value):
    return json.loads(json.dumps(value, default=str))
