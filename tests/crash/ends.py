"""Sources that a crash run feeds, and sinks that it reads with none of our code. `servers` are those that each needs."""

import datetime as dt
import gzip
import io
import json
import time

import fastavro
import pyarrow as pa
from pyarrow import parquet
from support.avro import encoded, framed, logical, record
from support.delta import Delta
from support.framed import Topic, message_class
from support.postgres import PostgresTable
from support.s3 import ParquetOnS3

FIELDS = {"ts": logical("long", "local-timestamp-micros"), "id": "long", "p": "int", "k": "string", "v": "int"}
PROTO = """syntax = "proto3"; import "google/protobuf/timestamp.proto";
message E {{ google.protobuf.Timestamp ts = 1; int64 id = 2; int32 p = 3; string k = 4; int32 v = 5; bool v{0} = {0}; }}"""


def _typed(rows):
    return [row | {"ts": dt.datetime.fromisoformat(row["ts"])} for row in rows]


class AvroSource:
    """Its messages have several writer schemas, and some are cut short."""

    format, partitions = "avro", 4

    def __init__(self, rng, cluster, registry):
        self._rng, self._topic = rng, Topic(cluster, registry, self.partitions)
        self.store, self.servers = cluster.broker, [cluster.broker, registry]
        self.args = ["--from", self._topic.url, "--format", self.format, "--schema-registry", registry.url]
        self.args += ["--on-error", "skip"]
        self._unused, *self._writers = map(self._writer, (6, 7, 8))

    def _writer(self, version):
        schema = fastavro.parse_schema(text := record(**FIELDS, **{f"v{version}": ["null", "boolean"]}))
        number = self._topic.register(text)
        return lambda row: framed(number, encoded(schema, row))

    def send(self, p, rows):
        """A job has to ask the registry for a schema that it has not met."""
        is_registry_down = self._topic.registry.process.poll() is not None
        messages = list(map(self._unused if is_registry_down else self._rng.choice(self._writers), _typed(rows)))
        messages.insert(self._rng.randrange(len(messages)), messages[0][:8])
        self._topic.cluster.send(self._topic.name, p, messages)


class ProtobufSource(AvroSource):
    format = "protobuf"

    def _writer(self, version):
        number, kind = self._topic.register(text := PROTO.format(version)), message_class({"e.proto": text}, "E")
        return lambda row: framed(number, b"\0" + kind(**row).SerializeToString())


class S3Source:
    """Its objects are in several formats."""

    partitions = 1

    def __init__(self, rng, s3):
        self._rng, self._prefix = rng, s3.prefix()
        self.store, self.servers, self.args = s3, [s3], ["--from", f"s3://{self._prefix}"]

    def send(self, p, rows):
        ending, data = self._rng.choice(["ndjson", "ndjson.gz", "parquet", "avro"]), io.BytesIO()
        if ending == "parquet":
            parquet.write_table(pa.Table.from_pylist(_typed(rows)), data)
        elif ending == "avro":
            fastavro.writer(data, record(**FIELDS), _typed(rows), sync_interval=500)
        else:
            text = "".join(json.dumps(row) + "\n" for row in rows).encode()
            data.write(gzip.compress(text) if ending.endswith("gz") else text)
        self.store.write(f"{self._prefix}/{rows[0]['id']:08}.{ending}", data.getvalue())


class PostgresSink:
    def __init__(self, postgres):
        self._table = PostgresTable(postgres)
        self.servers, self.args = [postgres], ["--to", self._table.to]

    def rows(self):
        return self._table.current() if self._table.run("SELECT to_regclass('out')")[0][0] else []


class DeltaSink:
    def __init__(self, path, s3=None):
        self._table = Delta(path, s3)
        self.servers, self.args = [s3] if s3 else [], ["--to", self._table.to, "--roll-rows", "5"]

    def rows(self):
        try:
            return self._table.rows()
        except self._table.deltalake.exceptions.TableNotFoundError:
            return []


class AvroSink:
    def __init__(self, cluster, registry):
        self._topic = Topic(cluster, registry)
        self.servers = [cluster.broker, registry]
        self.args = ["--to", self._topic.url]  # its source gives the registry

    def rows(self):
        time.sleep(0.3)  # the broker writes a transaction's marker after it has answered
        return [tuple(row.values()) for _, row in self._topic.written()]


class PartitionedSink:
    def __init__(self, s3, columns):
        self._folder, self._columns = ParquetOnS3(s3), columns
        self.servers, self.args = [s3], ["--to", self._folder.to, "--partition-by", "k", "--roll-rows", "5"]

    def rows(self):
        return self._folder.read(self._columns)
