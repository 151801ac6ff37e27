"""Objects with odd keys, objects that cannot be read, and objects that are stored again."""

import gzip

import pytest
from support import every, read_ndjson, refusal, run_rows
from test_s3 import SQL, as_parquet, lines, take

import ubik_duck
from ubik_duck.connectors.s3 import object_file, source
from ubik_duck.formats import text

URL = "s3://lake/in"
ARCHIVED = (403, "InvalidObjectState")
MANY = range(100_000, 130_000)


@pytest.fixture
def ids(tmp_path):
    return lambda **options: [n for (n,) in run_rows(SQL, URL, checkpoint=tmp_path / "job.duckdb", **options)]


@pytest.fixture
def small_ranges(monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr(object_file, "_LEAST_RANGE", 20_000)
    monkeypatch.setattr(object_file, "_MOST_AHEAD", 20_000)


def test_any_key_is_read(memory_s3):
    keys = sorted(["in//a", "in/b//c", "in/b/c", "in/b///c", "in/d e+%41?#&é\n"])
    for number, key in enumerate(keys):
        memory_s3.put(key, lines([number]))
    assert run_rows("SELECT id, _file FROM e", URL) == [(n, f"s3://lake/{key}") for n, key in enumerate(keys)]
    assert run_rows(SQL, f"{URL}/b//c") == [(keys.index("in/b//c"),)]


def test_an_archived_object_is_named_and_read_once_it_is_restored(memory_s3, ids):
    for number, key in enumerate("abc"):
        memory_s3.put(f"in/{key}", lines([number]), error=ARCHIVED if key == "b" else None)
    message = refusal("BAD_ROW", ids).message
    assert f"{URL}/b" in message and "archived" in message
    memory_s3.put("in/b", lines([1]))
    assert ids()[-2:] == [1, 2]


def test_an_archived_object_is_one_reject_under_skip(memory_s3, ids, tmp_path):
    memory_s3.put("in/a", lines([1]), error=ARCHIVED)
    memory_s3.put("in/b", lines([2]))
    skip = {"on_error": "skip", "rejects": tmp_path / "rejects"}
    assert ids(**skip) == [2]
    memory_s3.put("in/a", lines([1]), etag="restored")
    assert ids(**skip) == []
    assert [f"{URL}/a" in reject["position"] for reject in read_ndjson(skip["rejects"])] == [True]


@pytest.mark.parametrize(
    ("error", "words"),
    every(
        3,
        [((403, "AccessDenied"), "denied"), ((400, "KMS.DisabledException"), "KMS"), ((503, "SlowDown"), "be reached")],
    ),
)
def test_no_other_error_leaves_an_object_out(memory_s3, ids, monkeypatch, error, words):
    monkeypatch.setattr(source, "_PATIENCE_SECONDS", 0)
    memory_s3.put("in/a", lines([1]), error=error)
    failure = refusal("SOURCE_ERROR", ids, on_error="skip", follow=error[0] < 500)
    assert words in failure.message and f"{URL}/a" in failure.message and "hunter2" not in str(failure)
    memory_s3.put("in/a", lines([1]))
    assert ids(on_error="skip") == [1]


@pytest.mark.parametrize("form", every(3, [lines, lambda ids: gzip.compress(lines(ids), mtime=0), as_parquet]))
@pytest.mark.slow
def test_an_object_is_known_by_its_bytes(memory_s3, ids, small_ranges, form):
    memory_s3.put("in/a", form(MANY), etag="first-2")
    assert ids() == list(MANY)
    memory_s3.put("in/a", form(MANY), etag="second-3")
    assert ids() == []
    sent = memory_s3.bytes_sent
    assert ids() == [] and memory_s3.bytes_sent - sent < len(form(MANY))
    memory_s3.put("in/a", form([*MANY[:15_000], 999_999, *MANY[15_001:]]), etag="third-2")
    assert "replaced" in refusal("SOURCE_CHANGED", ids).message


@pytest.mark.parametrize("form", every(2, [lines, as_parquet]))
@pytest.mark.slow
def test_an_unfinished_object_goes_on_under_a_new_etag(memory_s3, tmp_path, small_ranges, form):
    options = {"checkpoint": tmp_path / "job.duckdb", "to": str(tmp_path / "out.ndjson")}
    memory_s3.put("in/a", form(MANY), etag="first-2")
    with ubik_duck.stream(SQL, URL, batch_rows=500, threads=1, **options) as stream:
        take(stream, 1000)
    assert len(read_ndjson(options["to"])) < len(MANY)
    memory_s3.put("in/a", form([999_999, *MANY[1:]]), etag="other-2")
    refusal("SOURCE_CHANGED", lambda: ubik_duck.stream(SQL, URL, **options).run())
    memory_s3.put("in/a", form(MANY), etag="second-3")
    ubik_duck.stream(SQL, URL, **options).run()
    assert [row["id"] for row in read_ndjson(options["to"])] == list(MANY)
