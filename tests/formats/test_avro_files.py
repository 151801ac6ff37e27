import gzip
import random

import pytest
from support import every, oracle, query, read_ndjson, refusal, run_rows, ubik

import ubik_duck

fastavro = pytest.importorskip("fastavro")
pytest.importorskip("pyruhvro")
from support.avro import BATCHED, ONE_BY_ONE, encoded, of_every_type, record  # noqa: E402

from ubik_duck.formats.avro.reader import AvroReader  # noqa: E402

V = record(v="long", s="string")
SYNC = b"0123456789abcdef"


def write(path, schema, rows, **how):
    with open(path, "wb") as file:
        fastavro.writer(file, schema, rows, sync_marker=SYNC, **how)
    return path


def numbered(path, count=100, **how):
    return write(path, V, [{"v": v, "s": f"text {v:03}"} for v in range(count)], sync_interval=100, **how)


def values(source, **options):
    return [v for (v,) in run_rows("SELECT v FROM e", source, **options)]


@pytest.mark.parametrize("cases", [BATCHED, BATCHED + ONE_BY_ONE], ids=["batched", "one by one"])
def test_every_type(tmp_path, cases, monkeypatch):
    schema, rows, sql = of_every_type(cases)
    if cases is BATCHED:
        monkeypatch.delattr(AvroReader, "_objects")
    spelled = "SELECT COLUMNS(*)::VARCHAR, typeof(COLUMNS(*)) FROM "
    assert run_rows(spelled + "e", write(tmp_path / "e.avro", schema, rows)) == query(oracle(), f"{spelled}({sql})")


def test_a_schema_that_is_no_record_gives_one_column(tmp_path):
    assert ubik_duck.stream("FROM e", write(tmp_path / "e.avro", "string", ["a"])).rows() == [{"value": "a"}]
    assert run_rows("FROM e", write(tmp_path / "e.avro", record(n="null", u=["int"]), [{"u": 1}])) == [(None, 1)]


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "zstandard", "bzip2", "xz"])
def test_codecs_and_magic_bytes(tmp_path, codec):
    assert values(numbered(tmp_path / "no ending", codec=codec)) == list(range(100))


def test_files_with_several_schemas(tmp_path):
    write(tmp_path / "1.avro", record(v="int", at=record("At", x="int")), [{"v": 1, "at": {"x": 1}}])
    later = record(new="string", V="long", at=record("At", y="string", x="long"))
    write(tmp_path / "2.avro", later, [{"new": "n", "V": 2**40, "at": {"x": 2, "y": "y"}}])
    assert run_rows("FROM e", tmp_path) == [(1, {"x": 1, "y": None}, None), (2**40, {"x": 2, "y": "y"}, "n")]
    got = run_rows("SELECT parse_filename(_file), count(*) FROM e GROUP BY 1 ORDER BY 1", tmp_path / "*.avro")
    assert got == [("1.avro", 1), ("2.avro", 1)]


@pytest.mark.parametrize("batch_rows", every(2, [3, None]))
def test_a_growing_file_gives_each_row_once(tmp_path, batch_rows):
    whole, path, got = numbered(tmp_path / "whole", 40).read_bytes(), tmp_path / "e.avro", []
    for size in (2, 50, len(whole) // 2, len(whole) - 1, len(whole)):
        path.write_bytes(whole[:size])
        got += values(path, checkpoint=tmp_path / "job.duckdb", flush=False, batch_rows=batch_rows)
    assert got == list(range(40))


def test_a_run_that_stops_within_a_block_goes_on_there(tmp_path):
    path, options = numbered(tmp_path / "e.avro", 20), {"checkpoint": tmp_path / "job.duckdb", "batch_rows": 3}
    sql = "SELECT v FROM e WHERE CASE WHEN v = 4 THEN error('no') ELSE true END"
    refusal("BAD_ROW", run_rows, sql, path, to=tmp_path / "o.ndjson", **options)
    run_rows(sql, path, to=tmp_path / "o.ndjson", on_error="skip", **options)
    assert [row["v"] for row in read_ndjson(tmp_path / "o.ndjson")] == [v for v in range(20) if v != 4]


def test_a_followed_folder(tmp_path):
    whole, got = numbered(tmp_path / "1.avro").read_bytes(), []
    (tmp_path / "2.avro").write_bytes(whole[:500])
    with ubik_duck.stream("SELECT v FROM e", tmp_path, follow=True) as stream:
        for batch in stream:
            got += batch["v"].to_pylist()
            if len(got) == 200:
                break
            with open(tmp_path / "2.avro", "ab") as file:
                file.write(whole[file.tell() :])
    assert got == [*range(100)] * 2


def test_a_cut_file_gives_its_whole_blocks_and_one_bad_row(tmp_path):
    path = numbered(tmp_path / "e.avro")
    with open(path, "rb") as file:
        kept = 100 - list(fastavro.block_reader(file))[-1].num_records
    path.write_bytes(path.read_bytes()[:-20])
    assert f"row {kept + 1}: the file is cut short" in refusal("BAD_ROW", values, path).message
    options = {"on_error": "skip", "rejects": tmp_path / "bad.ndjson", "checkpoint": tmp_path / "job.duckdb"}
    with pytest.warns(UserWarning, match="unfinished"):  # its writer may yet go on
        assert values(path, **options) == list(range(kept))
    assert values(path, flush=True, **options) == values(path, flush=True, **options) == []
    assert len(read_ndjson(tmp_path / "bad.ndjson")) == 1


def test_damage_costs_a_row_or_a_block(tmp_path):
    whole = (path := numbered(tmp_path / "e.avro")).read_bytes()
    path.write_bytes(whole.replace(b"text 050", b"text \xff50"))
    assert [v for v, _ in run_rows("FROM e", path, on_error="skip")] == [v for v in range(100) if v != 50]
    path.write_bytes(whole.replace(encoded("string", "text 050"), b"\x7etext 050"))
    stream = ubik_duck.stream("FROM e", path, on_error="skip")
    assert [row["v"] for row in stream.rows()] == [v for v in range(100) if v // 10 != 5]
    assert stream.stats.bad_row == 10
    path.write_bytes(whole[:600] + whole[603:])
    assert "is damaged" in refusal("SOURCE_ERROR", values, path).message


@pytest.mark.parametrize("seed", every(8, range(8)))
def test_garbled_files_never_crash(tmp_path, seed):
    schema, rows, _ = of_every_type(BATCHED + ONE_BY_ONE * (seed % 2))
    whole, chance = (
        write(path := tmp_path / "e.avro", schema, rows * 20, sync_interval=1).read_bytes(),
        random.Random(seed),
    )
    blocks = [bytearray(block) for block in whole.split(SYNC)]
    for block in blocks[1:-1]:
        block[chance.randrange(3, len(block))] = chance.randrange(256)
    path.write_bytes(SYNC.join(blocks))
    stream = ubik_duck.stream("FROM e", path, on_error="skip")
    assert len(stream.arrow()) + stream.stats.bad_row == 60 > stream.stats.bad_row > 0


def test_what_is_not_avro_or_cannot_be_read_is_refused(tmp_path):
    (text := tmp_path / "e.ndjson").write_text('{"v": 1}\n')
    assert "not an Avro container" in refusal("SOURCE_ERROR", values, text, format="avro").message
    assert "for Kafka" in refusal("USAGE", values, text, format="protobuf").message
    (packed := tmp_path / "e.avro.gz").write_bytes(gzip.compress(numbered(tmp_path / "e.avro").read_bytes()))
    assert "Decompress" in refusal("SOURCE_ERROR", values, packed).hint
    assert "an Avro file" in refusal("SOURCE_ERROR", values, tmp_path / "e.avro", format="csv").message


@pytest.mark.long
def test_a_pipe_is_refused(tmp_path):
    with open(numbered(tmp_path / "e.avro"), "rb") as file:
        assert "Avro cannot be read from a pipe" in ubik("--from", "-", "FROM e", stdin=file).stderr


@pytest.mark.parametrize("name", ["e", "e.csv", "e.ndjson"])
def test_unknown_binary_files_are_refused(tmp_path, name):
    records = b"".join(encoded(V, {"v": v, "s": "some text"}) for v in range(200))
    for data in (
        *(random.Random(seed).randbytes(3000) for seed in range(5)),
        records,
        b"ORC\x0a\x06\x12\x04\x08\x03P\0",
    ):
        (tmp_path / name).write_bytes(data)
        assert "is not text" in refusal("SOURCE_ERROR", run_rows, "FROM e", tmp_path / name).message


def test_control_characters_may_delimit_text(tmp_path):
    (path := tmp_path / "e.csv").write_text("a\x01b\n1\x01x\x02y\x03z\n")
    assert run_rows("FROM e", path, csv={"delim": "\x01"}) == [(1, "x\x02y\x03z")]
