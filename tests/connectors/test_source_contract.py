"""One rule for every source that can grow: it gives each record once and in order, or refuses to go on."""

import io
import json

import pyarrow as pa
import pytest
from pyarrow import parquet
from support import read_ndjson, refusal
from support.jobs import Job

BAD = None  # in place of an id, it stands for a record that cannot be read


def json_record(number):
    return b"{broken" if number is BAD else json.dumps({"id": number}).encode()


def as_ndjson(ids):
    return b"".join(json_record(number) + b"\n" for number in ids)


def as_csv(ids):
    return b"id,v\n" + b"".join(b"1,2,3\n" if number is BAD else b"%d,a\n" % number for number in ids)


def as_parquet(ids):
    column = [str(number) for number in ids] if BAD in ids else list(ids)
    parquet.write_table(pa.table({"id": column}), data := io.BytesIO(), row_group_size=3)
    return data.getvalue()


def as_avro(ids):
    """Each record has a block of its own. A bad one has a string that is longer than that."""
    fastavro = pytest.importorskip("fastavro")
    from support.avro import record

    rows = [{"id": number or 0, "v": "bad" if number is BAD else ""} for number in ids]
    fastavro.writer(data := io.BytesIO(), record(id="long", v="string"), rows, sync_interval=1)
    return data.getvalue().replace(b"\x06bad", b"\x7ebad")


FORMATS = {"ndjson": as_ndjson, "csv": as_csv, "parquet": as_parquet, "avro": as_avro}


class Folder:
    def __init__(self, path, format):
        self.path, self.format, self.count = path, format, 0
        self.address, self.options = str(path), {}

    def add(self, *ids):
        self.count += 1
        self.put(f"{self.count}.{self.format}", FORMATS[self.format](ids))

    def replace(self, *ids):
        self.count = 0
        self.add(*ids)

    def put(self, name, data):
        self.path.mkdir(exist_ok=True)
        (self.path / name).write_bytes(data)


class Prefix(Folder):
    def __init__(self, s3, format):
        super().__init__(s3.prefix(), format)
        self.s3, self.address = s3, f"s3://{self.path}"

    def put(self, name, data):
        self.s3.write(f"{self.path}/{name}", data)


class Topic:
    def __init__(self, cluster, format, registry):
        self.cluster, self.encode, self.options = cluster, json_record, {}
        if format == "json":
            self.name = cluster.topic(partitions=1)
        else:
            self._frame(format, registry)
        self.address = cluster.url(self.name)

    def _frame(self, format, registry):
        from support.avro import encoded, framed, record
        from support.framed import Topic, message_class

        topic, text = Topic(self.cluster, registry), 'syntax = "proto3"; message M { int64 id = 1; }'
        schema_id = topic.register(record(id="long") if format == "avro" else text)
        kind = message_class({"m.proto": text}, "M") if format == "protobuf" else None

        def encode(number):
            if number is BAD:
                return encode(2**40)[:-1]
            return framed(schema_id, b"\0" + kind(id=number).SerializeToString() if kind else encoded("long", number))

        self.name, self.encode, self.options = topic.name, encode, topic.options | {"format": format}

    def add(self, *ids):
        self.cluster.send(self.name, 0, list(map(self.encode, ids)))

    def replace(self, *ids):
        if not self.cluster.broker:
            pytest.skip("needs a real broker, and so Java and Maven")
        self.cluster.delete(self.name)
        self.cluster.topic(self.name, partitions=1)
        self.add(*ids)


def on(server, format, *marks):
    return pytest.param((server, format), id=f"{format} on {server}", marks=[pytest.mark.xdist_group(server), *marks])


@pytest.fixture(
    params=[
        *(pytest.param(("disk", format), id=format) for format in FORMATS),
        *(on("s3", format, pytest.mark.long) for format in FORMATS),
        *(on("kafka", format, pytest.mark.long) for format in ("json", "avro", "protobuf")),
    ]
)
def source(request, tmp_path, monkeypatch):
    place, format = request.param
    if place == "disk":
        return Folder(tmp_path / "in", format)
    if place == "s3":
        monkeypatch.setattr("ubik_duck.connectors.s3.source._SECONDS_A_REQUEST", 0.05)
        return Prefix(request.getfixturevalue("s3"), format)
    registry = None if format == "json" else request.getfixturevalue("apicurio")
    return Topic(request.getfixturevalue("cluster"), format, registry)


class SourceJob(Job):
    def __init__(self, folder, source):
        self.out, self.rejects = folder / "out.ndjson", folder / "rejects.ndjson"
        super().__init__(folder, "SELECT id FROM e", to=self.out, **source.options)
        self.source = source.address

    def run(self, **options):
        self.stream(**options).run()
        return self.ids()

    def ids(self):
        return [row["id"] for row in read_ndjson(self.out)]


@pytest.fixture
def job(tmp_path, source):
    return SourceJob(tmp_path, source)


def test_each_row_comes_once_wherever_a_run_stops(job, source):
    source.add(*range(40))
    with job.stream(batch_rows=2, threads=1) as stream:
        next(stream)
    assert 0 < len(job.ids()) < 40
    source.add(40, 41)
    assert job.run() == list(range(42))
    assert job.run() == list(range(42))


def test_new_rows_are_followed_and_not_read_again(job, source):
    source.add(1)
    with job.stream(follow=True) as stream:
        for number in (1, 2):
            assert next(stream)["id"].to_pylist() == [number]
            source.add(number + 1)
    assert job.run() == [1, 2, 3]


def test_a_bad_row_stops_the_job_before_it_and_can_then_be_skipped_once(job, source):
    source.add(1)
    source.add(2, BAD, 3)
    options = {"schema": {"id": "BIGINT"}, "rejects": job.rejects}
    refusal("BAD_ROW", job.run, batch_rows=1, **options)
    assert job.ids() == [1, 2]
    for _ in range(2):
        assert job.run(on_error="skip", **options) == [1, 2, 3]
        assert len(read_ndjson(job.rejects)) == 1


def test_other_records_in_the_place_of_those_that_were_read_are_refused(job, source):
    source.add(1, 2)
    job.run()
    source.replace(7, 8, 9)
    refusal("SOURCE_CHANGED", job.run)
    assert job.ids() == [1, 2]
