"""Fields that are renamed or widened to a union, in files and topics alike."""

import pytest
from support import refusal, run_rows

fastavro = pytest.importorskip("fastavro")
for module in ("pyruhvro", "google.protobuf", "confluent_kafka.schema_registry"):
    pytest.importorskip(module)
from support.avro import StandIn, record  # noqa: E402
from support.framed import Topic  # noqa: E402

FIXED = {"type": "fixed", "name": "F", "size": 1}


class Folder:
    def __init__(self, path):
        self.url, self.options = path, {}
        path.mkdir()

    def add(self, schema, *rows):
        with open(self.url / f"{len(list(self.url.iterdir()))}.avro", "wb") as file:
            fastavro.writer(file, schema, rows)


class Messages(Topic):
    def add(self, schema, *rows):
        self.send(*self.avro(schema, *rows))


@pytest.fixture(params=["files", pytest.param("topic", marks=[pytest.mark.long, pytest.mark.xdist_group("kafka")])])
def source(request, tmp_path):
    if request.param == "files":
        yield Folder(tmp_path / "d")
    else:
        with StandIn() as registry:
            yield Messages(request.getfixturevalue("cluster"), registry)


@pytest.fixture
def rows(source):
    return lambda sql, **options: run_rows(sql, source.url, **source.options, **options)


@pytest.fixture
def resumed(rows, tmp_path):
    return lambda sql, **options: rows(sql, checkpoint=tmp_path / "job.duckdb", **options)


def aliased(schema, **aliases):
    return schema | {"fields": [each | {"aliases": aliases.get(each["name"], [])} for each in schema["fields"]]}


OLD = record(amt="int", at={"type": "array", "items": record("At", x="int")}), {"amt": 5, "at": [{"x": 1}]}
PLACE = aliased(record("At", lat="long"), lat=["x"])
NEW = (
    aliased(record(amount="long", places={"type": "array", "items": PLACE}), amount=["amt"], places=["at"]),
    {"amount": 7, "places": [{"lat": 2}]},
)
BY_OLD, BY_NEW = 'SELECT sum(amt), sum("at"[1].x) FROM e', "SELECT sum(amount), sum(places[1].lat) FROM e"


@pytest.mark.parametrize("first, second, sql", [(OLD, NEW, BY_OLD), (NEW, OLD, BY_NEW)], ids=["forward", "backward"])
@pytest.mark.slow
def test_a_renamed_field_keeps_its_values(source, rows, resumed, first, second, sql):
    source.add(*first)
    resumed(sql, flush=False)
    source.add(*second)
    assert resumed(sql) == rows(BY_OLD) == rows(BY_NEW) == [(12, 3)]


def test_a_chain_of_renames_that_widen(source, rows):
    source.add(record(a="int"), {"a": 1})
    source.add(aliased(record(b="int"), b=["a"]), {"b": 2})
    source.add(aliased(record(c="long"), c=["b"]), {"c": 2**40})
    assert rows("FROM e") == [(1, 1, 1), (2, 2, 2), (2**40,) * 3]


def test_a_field_of_the_name_itself_comes_before_an_alias(source, rows):
    source.add(record(a="int"), {"a": 1})
    source.add(aliased(record(b="int", a="int"), b=["a"]), {"b": 2, "a": 3})
    assert rows("SELECT a, b FROM e") == [(1, 1), (3, 2)]


@pytest.mark.slow
def test_a_field_that_becomes_a_union_keeps_its_values(source, rows, resumed):
    sql = "SELECT sum(v), sum(o.v), count(DISTINCT s) FROM e"
    source.add(record(v="int", o=record("O", v="long"), s="string"), {"v": 1, "o": {"v": 1}, "s": "a"})
    resumed(sql, flush=False)
    wide = record(v=["string", "long"], o=["string", record("O", v=["null", "long", "string"])], s=["string", "long"])
    source.add(wide, {"v": 2, "o": {"v": 2}, "s": "a"})
    assert resumed(sql) == rows(sql) == [(3, 3, 1)]
    source.add(wide, {"v": "x", "o": "y", "s": 5})
    assert rows("SELECT v, s FROM e") == [("1", "a"), ("2", "a"), ("x", "5")]
    assert rows("SELECT v.long, v.string FROM e") == [(1, None), (2, None), (None, "x")]
    assert rows("SELECT o.string, o.O.v.long FROM e") == [(None, 1), (None, 2), ("y", None)]
    assert "union" in refusal("BAD_ROW", resumed, sql).message


def test_a_union_takes_the_values_of_a_plain_field(source, resumed):
    source.add(record(v=["string", "long", record("P", x="int")]), {"v": "a"})
    assert resumed("SELECT v.string, v.long, v.P.x FROM e") == [("a", None, None)]
    for kind, value in (
        ("int", 5),
        (["null", "string"], None),
        (record("P", x="int"), {"x": 1}),
        (["int", "string"], 6),
    ):
        source.add(record(v=kind), {"v": value})
    got = resumed("SELECT v.string, v.long, v.P.x FROM e")
    assert got == [(None, 5, None), (None, None, None), (None, None, 1), (None, 6, None)]


def test_bytes_keep_their_value_in_a_union(source, resumed):
    source.add(record(v="bytes"), {"v": b" \xff"})
    resumed("FROM e")
    source.add(record(v=["bytes", "string"]), {"v": b" \xff"}, {"v": "é "})
    assert resumed("FROM e") == [(b" \xff",), ("é ".encode(),)]


@pytest.mark.parametrize("more", [{}, {"f": ["null", FIXED]}], ids=["batched", "one by one"])
def test_a_union_within_a_record_that_is_absent(source, rows, more):
    inner = record("I", v=["string", "long"], w=record("J", u=["null", "long", "bytes"]))
    full = {"v": "a", "w": {"u": 1}}
    schema = record(o=["null", inner], l={"type": "array", "items": ["null", "I"]}, u=["long", "I"], **more)
    source.add(schema, {"o": None, "l": [None, full], "u": 3}, {"o": full, "l": [], "u": full})
    got = rows("SELECT o.v.string, o.w.u.long, l[2].v.string, u.I.v.string, o IS NULL FROM e")
    assert got == [(None, None, "a", None, True), ("a", 1, None, "a", False)]


def test_a_value_that_outgrows_its_column_widens_it(source, resumed):
    source.add(record(v="int"), {"v": 1})
    assert resumed("SELECT max(v) FROM e") == [(1,)]
    source.add(record(v="long"), {"v": 2**40})
    with pytest.warns(UserWarning, match="is now BIGINT"):
        assert resumed("SELECT max(v) FROM e") == [(2**40,)]


def test_a_union_that_gains_a_branch_loses_no_value(source, resumed):
    source.add(record(v=["int", "string"]), {"v": 1})
    assert resumed("SELECT v FROM e") == [({"int": 1, "string": None},)]
    source.add(record(v=["int", "string", "boolean"]), {"v": True})
    with pytest.warns(UserWarning, match="is now"):
        assert resumed("SELECT v FROM e") == [({"int": None, "string": None, "boolean": True},)]
