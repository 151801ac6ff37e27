"""Objects on S3 as a source, and a Parquet sink there. The oracle for an object is the same file on disk."""

import gzip
import io
import json
import threading
import time
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import fastavro
import pyarrow as pa
import pytest
from pyarrow import parquet
from support import at, every, read_ndjson, refusal, rows_of, run_rows
from support.avro import record
from support.s3 import ParquetOnS3

import ubik_duck
from scripts import local_ray, s3_server
from ubik_duck.connectors.s3 import client, object_file, source
from ubik_duck.connectors.source import ReadContext
from ubik_duck.formats import text

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]
SQL = "SELECT id FROM e"


def lines(ids, **fields):
    return "".join(json.dumps({"id": number, **fields}) + "\n" for number in ids).encode()


def as_parquet(ids):
    parquet.write_table(pa.table({"id": ids, "v": list(map(str, ids))}), data := io.BytesIO(), row_group_size=700)
    return data.getvalue()


def as_avro(ids, **how):
    rows = ({"id": number, "v": str(number)} for number in ids)
    fastavro.writer(data := io.BytesIO(), record(id="long", v="string"), rows, sync_interval=2000, **how)
    return data.getvalue()


class Lake:
    def __init__(self, s3, folder):
        self.s3, self.prefix, self.checkpoint = s3, s3.prefix(), folder / "job.duckdb"
        self.url = f"s3://{self.prefix}"

    def put(self, key, data):
        self.s3.write(f"{self.prefix}/{key}", data)

    def delete(self, key):
        self.s3.files.delete_file(f"{self.prefix}/{key}")

    def stream(self, sql=SQL, **options):
        return ubik_duck.stream(sql, self.url, checkpoint=self.checkpoint, **options)

    def ids(self, **options):
        return [row["id"] for row in self.stream(**options).rows()]


@pytest.fixture
def lake(s3, tmp_path):
    return Lake(s3, tmp_path)


@pytest.fixture
def quick(monkeypatch):
    for name in ("_SECONDS_A_REQUEST", "_LONGEST_QUIET_REST", "_RETRY_SECONDS"):
        monkeypatch.setattr(source, name, 0.05)


def take(stream, count):
    ids = []
    while len(ids) < count:
        ids += next(stream)["id"].to_pylist()
    return ids


BROKEN = lines(range(3000), v="é") + b'{broken\n\n{"id": 7}'
CSV = b"id,v\n" + b"".join(b'%d,"a\nb"\n' % number for number in range(3000)) + b"1,2,3\n7,z"
FILES = {
    "a.ndjson": (BROKEN, {}),
    "a.csv.gz": (gzip.compress(CSV), {}),
    "k=a%2Fb/a.parquet": (as_parquet(range(3000)), {}),
    "a.zst": (pa.compress(BROKEN, "zstd", asbytes=True), {}),
    "a.csv": (CSV, {}),
    "wide.csv": (CSV.decode().encode("utf-16"), {}),
    "a.json": (json.dumps([{"id": number} for number in range(3000)], indent=1).encode(), {}),
    "unnamed": (as_parquet(range(3000)), {}),
    "a.avro": (as_avro(range(3000), codec="deflate"), {}),
    "cut.avro": (as_avro(range(3000))[:-30], {}),
    "a b+é.log": (b"one line\nof text", {"format": "lines"}),
    "a.txt": (
        "x\n1;日本\n2;b\n".encode("sjis"),
        {"csv": {"skip": 1, "names": ["id", "v"], "encoding": "sjis", "header": False}},
    ),
}


@pytest.mark.parametrize("key", every(12, FILES))
def test_an_object_reads_as_the_file_does(lake, tmp_path, monkeypatch, key):
    monkeypatch.setattr(text, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr(object_file, "_LEAST_RANGE", 1000)
    (data, options), path = FILES[key], tmp_path / "in" / key
    lake.put(key, data)
    path.parent.mkdir(parents=True)
    path.write_bytes(data)

    def read(place, rejects):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            table = ubik_duck.stream(
                "SELECT *, _file AS f FROM e", place, on_error="skip", rejects=rejects, **options
            ).arrow()
        found = [
            table.schema,
            rows_of(table),
            rejects.exists() and read_ndjson(rejects),
            [str(w.message) for w in said],
        ]
        return repr(found).replace(place, "").replace(str(rejects), "")

    assert read(lake.url, tmp_path / "r1") == read(str(tmp_path / "in"), tmp_path / "r2")


@pytest.mark.long
def test_a_prefix_an_object_and_a_glob_choose_as_on_disk(lake, tmp_path):
    keys = ["a.json", "b.jsonl", "x/c.json", "x/y/d.json", "xx/e.json", "_SUCCESS", "_tmp/f.json", ".g.json", "h.tmp"]
    for number, key in enumerate(keys):
        lake.put(key, lines([number]))
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes(lines([number]))
    for rest in ("", "/x", "/x/", "/a.json", "/*.json", "/**/*.json", "/x*/?.json", "/x/**", "/[ab].*"):
        assert run_rows(SQL, lake.url + rest) == run_rows(SQL, f"{tmp_path}{rest}"), rest
    assert "No object matches" in refusal("SOURCE_ERROR", run_rows, SQL, f"{lake.url}/a").message


def test_new_objects_are_followed_whatever_their_keys(lake, quick):
    with lake.stream(follow=True) as stream:
        for number, key in enumerate(["m", "a", "z/1"]):
            lake.put(key, lines([number]).strip())
            assert take(stream, 1) == [number]
    lake.put("b", lines([3]))
    assert lake.ids()[-1:] == [3]
    assert lake.ids() == []


@pytest.mark.long
def test_many_objects_take_few_commits_and_a_small_position(lake):
    files = lake.s3.files

    def put(number):
        with files.open_output_stream(f"{lake.prefix}/{number:04}.json") as out:
            out.write(lines([number]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(put, range(1100)))
    batches = list(lake.stream())
    assert [number for batch in batches for number in batch["id"].to_pylist()] == list(range(1100))
    assert len(batches) < 20
    with lake.stream() as again:
        assert len(again._job.migration.progress.dumps()) < 50 * 1100
        assert again.rows() == []


def test_a_quiet_prefix_is_listed_less_and_less_often(lake, monkeypatch):
    now, listings = [0.0], []
    objects = source.S3Source(lake.url, ubik_duck.options.parse_options({"follow": True}), (), ())
    monkeypatch.setattr(objects._prefix, "objects", lambda: listings.append(now[0]) or [])
    monkeypatch.setattr(source, "time", type("Clock", (), {"monotonic": lambda: now[0], "sleep": lambda _: None}))
    chunks = objects.read({}, ReadContext())
    for now[0] in range(40):
        next(chunks)
    assert listings == [0, 1, 3, 7, 15, 25, 35]


@pytest.mark.parametrize("key", every(6, ["a.csv.gz", "a.ndjson", "a.json", "unnamed", "a.avro", "cut.avro"]))
@pytest.mark.filterwarnings("ignore")
@pytest.mark.long
def test_a_resume_within_an_object_is_exact(lake, tmp_path, key):
    lake.put(key, FILES[key][0])
    sink = {"to": str(tmp_path / "out.ndjson"), "on_error": "skip", "rejects": tmp_path / "r1"}
    with lake.stream(batch_rows=500, **sink) as stream:
        take(stream, 1000)
    assert 0 < len(read_ndjson(sink["to"])) < 3000
    lake.put("0", FILES[key][0])
    lake.stream(**sink).run()
    whole = ubik_duck.stream(SQL, lake.url, on_error="skip", rejects=tmp_path / "r2").rows()
    assert read_ndjson(sink["to"]) == whole
    if (tmp_path / "r2").exists():
        assert read_ndjson(tmp_path / "r1") == read_ndjson(tmp_path / "r2")[::-1]


def test_a_replaced_object_is_refused_and_a_deleted_one_is_not(lake):
    lake.put("a", lines([1]))
    lake.put("b", lines([2]))
    assert lake.ids() == [1, 2]
    lake.put("b", lines([3]))
    assert f"{lake.url}/b" in refusal("SOURCE_CHANGED", lake.ids).message
    lake.put("b", lines([2]))
    assert lake.ids() == []
    lake.delete("a"), lake.delete("b")
    assert lake.ids() == []
    lake.put("c", lines([4]))
    assert lake.ids() == [4]


@pytest.mark.parametrize("fate", every(2, ["replaced", "deleted"]))
@pytest.mark.long
def test_an_object_that_changes_while_it_is_read_gives_no_row_of_the_new_one(lake, monkeypatch, quick, fate):
    monkeypatch.setattr(text, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr(object_file, "_MOST_AHEAD", 1000)
    lake.put("a", lines(range(100_000, 200_000)))
    with lake.stream(batch_rows=1000, threads=1) as stream:
        ids = take(stream, 1)
        lake.put("a", lines(range(300_000, 400_000))) if fate == "replaced" else lake.delete("a")
        error = refusal("SOURCE_CHANGED", lambda: [ids.extend(batch["id"].to_pylist()) for batch in stream])
    assert fate in error.message
    assert ids == list(range(100_000, 100_000 + len(ids)))


def test_a_late_value_widens_its_column_by_reading_again(lake):
    for number in range(12):
        lake.put(f"{number:02}", lines(["x" if number == 9 else number]))
    assert lake.ids() == [*"012345678", "x", "10", "11"]


def test_a_cut_object_is_an_error_even_if_followed(lake):
    lake.put("a.gz", gzip.compress(BROKEN)[:-900])
    assert f"{lake.url}/a.gz cannot be read" in refusal("SOURCE_ERROR", lake.ids, follow=True).message


@pytest.mark.long
def test_memory_does_not_follow_an_objects_size(lake):
    lake.put("a", lines(range(1000), pad="x" * 1000) * 200)
    tracemalloc.start()
    try:
        assert run_rows("SELECT count(id) FROM e", lake.url, threads=1) == [(200_000,)]
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()


def test_the_jobs_own_sink_is_not_read_back(lake):
    sink = ParquetOnS3(lake.s3, f"{lake.prefix}/out")
    for number in range(2):
        lake.put(f"out{number}", lines([number]))
        lake.stream(to=sink.to).run()
    assert sink.ids() == [0, 1]


@pytest.mark.parametrize("executor", ["local", pytest.param("ray", marks=pytest.mark.long)])
def test_two_streams_are_joined(lake, monkeypatch, request, executor):
    if executor == "ray":
        ray = pytest.importorskip("ray")
        if not ray.is_initialized():
            local_ray.start(num_cpus=2, object_store_memory=200 * 2**20)
            request.addfinalizer(ray.shutdown)
    monkeypatch.setattr(text, "CHUNK_BYTES", 5000)
    lake.put("a/1", lines(range(3000)))
    lake.put("b/1", as_parquet(range(2000, 5000)))
    streams = {name: f"{lake.url}/{name}" for name in "ab"}
    sql = "SELECT count(*), sum(a.id), min(b._file) FROM a JOIN b ON a.id = b.id"
    got = run_rows(sql, None, streams=streams, threads=2, executor=executor)
    assert got == [(1000, sum(range(2000, 3000)), f"{lake.url}/b/1")]


def test_a_missing_bucket_and_missing_rights_are_named(lake, monkeypatch):
    lake.put("a", lines([1]))
    assert "no bucket absent" in refusal("SOURCE_ERROR", run_rows, SQL, "s3://absent/x", follow=True).message
    assert "no bucket absent" in refusal("SINK_ERROR", run_rows, SQL, lake.url, to="parquet://s3://absent/x").message
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_server.READER_KEY)
    error = refusal("SOURCE_ERROR", lake.ids, follow=True)
    assert "denied" in error.message
    assert s3_server.SECRET not in str(error)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3_server.READER_SECRET)
    assert "denied" in refusal("SINK_ERROR", lake.ids, to=ParquetOnS3(lake.s3).to).message


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"checkpoint": "s3://lake/job.duckdb"}, "on this machine"),
        ({"rejects": "s3://lake/rejects.ndjson"}, "on this machine"),
        ({"to": "s3://lake/out"}, "parquet://s3://"),
        ({"to": "parquet://s3://key:hunter2@lake/out"}, "AWS_ACCESS_KEY_ID"),
        ({"to": "parquet://gs://lake/out"}, "parquet://s3://"),
        ({"source": "s3://key:hunter2@lake/in"}, "AWS_ACCESS_KEY_ID"),
        ({"source": "s3://"}, "s3://BUCKET/PREFIX"),
        ({"source": "s3://lake/in", "watermark_per": "file"}, "on disk"),
    ],
)
def test_what_cannot_be_on_s3_is_refused_without_a_request(monkeypatch, options, words):
    monkeypatch.setattr(client, "_connect", None)
    error = refusal("USAGE", ubik_duck.stream, SQL, **{"source": [{"id": 1}]} | options)
    assert words in str(error)
    assert "hunter2" not in str(error)


@pytest.mark.long
def test_a_restart_of_the_server_is_waited_out_and_closes_no_window(lake, quick, monkeypatch):
    monkeypatch.setattr(source, "_PATIENCE_SECONDS", 0.2)
    sql = "SELECT count(*) AS id FROM e GROUP BY TUMBLE(ts, INTERVAL 10 SECOND)"
    lake.put("a", "".join(json.dumps(at(second)) + "\n" for second in (1, 11)).encode())

    is_returning = threading.Event()

    def come_back():
        time.sleep(4)
        is_returning.set()
        lake.s3.start()

    with warnings.catch_warnings(record=True) as said, lake.stream(sql, follow=True, idle_timeout="2s") as stream:
        warnings.simplefilter("always")
        assert take(stream, 1) == [1]
        lake.s3.kill()
        assert "cannot be reached" in refusal("SOURCE_ERROR", run_rows, SQL, lake.url).message
        (restart := threading.Thread(target=come_back)).start()
        try:
            assert take(stream, 1) == [1]
            assert is_returning.is_set()
        finally:
            restart.join()
    assert len(said) == 1


@pytest.mark.long
def test_a_sink_waits_for_the_server(s3, tmp_path):
    sink, path = ParquetOnS3(s3), tmp_path / "e.ndjson"
    path.write_bytes(lines([1]))
    options = {"checkpoint": tmp_path / "job.duckdb", "to": sink.to, "roll_rows": 1}
    with ubik_duck.stream(SQL, path, follow=True, **options) as stream:
        assert take(stream, 1) == [1]
        s3.kill()
        (restart := threading.Timer(3, s3.start)).start()
        path.write_bytes(lines([1, 2]))
        try:
            with pytest.warns(UserWarning, match="cannot be reached"):
                assert take(stream, 1) == [2]
        finally:
            restart.join()
    assert sink.ids() == [1, 2]
