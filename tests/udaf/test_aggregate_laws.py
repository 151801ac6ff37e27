"""However rows are split, merging the parts gives what one pass gives."""

import random

import pyarrow as pa
import pytest
from pyarrow import parquet
from support import assert_close, calls_of, every, oracle, query, refusal, rows_of, run_rows

import ubik_duck
from ubik_duck.udaf import factory, registry

BUILT_IN = [entry for entry in registry.definitions() if entry.version is None]


def make_rows(rng, count):
    """Group 0 has only NULLs, group 1 one row, and group 2 a constant."""

    def maybe(value):
        return None if rng.random() < 0.2 else value

    rows = [{"g": 0}, {"g": 0}, {"g": 1, "x": 4, "y": 0.5, "b": True}, *[{"g": 2, "x": 7, "y": 0.1, "b": False}] * 7]
    rows += [
        {
            "g": rng.randrange(3, 6),
            "x": maybe(rng.randint(-4, 4)),
            "y": maybe(1e3 + rng.random()),
            "b": maybe(rng.random() < 0.8),
        }
        for _ in range(count)
    ]
    rng.shuffle(rows)
    schema = pa.schema({"g": pa.int64(), "x": pa.int64(), "y": pa.float64(), "b": pa.bool_(), "i": pa.int64()})
    return pa.Table.from_pylist([row | {"i": i} for i, row in enumerate(rows)], schema)


@pytest.mark.parametrize("entry", every(13, BUILT_IN), ids=lambda entry: entry.name)
def test_any_split_equals_duckdb(entry):
    rng = random.Random(entry.name)
    rows, con = make_rows(rng, 40), oracle()
    con.register("t", rows)
    cast = "::JSON" if entry.name == "variant_group_object" else ""  # one VARIANT has several encodings
    sql = f"SELECT g, {', '.join(f'{entry.name}({args}){cast}' for args in calls_of(entry))} FROM t GROUP BY g"
    exact = sql.replace("approx_count_distinct(", "count(DISTINCT ")
    is_duckdbs = entry.duckdb_equal or exact != sql
    expected = (con.sql(exact) if is_duckdbs else ubik_duck.sql(con, sql)).order("g").to_arrow_table()
    for batch_rows in (None, rng.randint(3, 9)):
        got = ubik_duck.stream(sql, rows, batch_rows=batch_rows).arrow()
        assert got.schema.types == expected.schema.types
        assert_close(rows_of(got), rows_of(expected))


def wrap(suffix, args, rng):
    """The arguments of a suffix, from those of the aggregate inside it."""
    own = {"If": ["b"], "Map": ["x % 2"], "ArgMin": ["abs(x)"], "ArgMax": ["x // 3"], "Resample": ["x", "-2", "3", "2"]}
    if suffix in ("Array", "ForEach"):
        length = rng.choice(["2", "abs(x) % 3"])
        return [arg if arg[0] in "-0123456789" else f"[{arg}, {arg}][:{length}]" for arg in args]
    if suffix == "Tuple":
        return [arg if arg[0] in "-0123456789" else f"{{p: {arg}, q: {arg}}}" for arg in args]
    return args + own.get(suffix, [])


def random_call(rng):
    entry = rng.choice([each for each in BUILT_IN if each.name != "variant_group_object"])  # its keys may not repeat
    name, args, last = entry.name, rng.choice(calls_of(entry)).split(", "), None
    for _ in range(rng.randint(1, 3)):
        last = rng.choice(
            [suffix for suffix in factory.SUFFIXES if suffix not in (last, "State", "Merge", "SimpleState")]
        )
        name, args = name + last, wrap(last, args, rng)
    return name, ", ".join(args)


@pytest.mark.parametrize("seed", every(20, range(40)))
def test_a_random_chain_is_the_same_in_batches_and_through_stored_states(seed, tmp_path):
    rng = random.Random(seed)
    (name, args), rows, con = random_call(rng), make_rows(rng, 25), oracle()
    con.register("t", rows)
    sql = f"SELECT g, {name}({args}) AS v FROM t GROUP BY g ORDER BY g"
    expected = rows_of(ubik_duck.sql(con, sql).to_arrow_table())
    assert_close(run_rows(sql, rows, batch_rows=rng.randint(4, 12)), expected, sql)
    states = f"SELECT g, i // {rng.randint(2, 9)} AS part, {name}State({args}) AS st FROM t GROUP BY ALL ORDER BY part"
    ubik_duck.sql(con, states).write_parquet(str(tmp_path / "states.parquet"))
    merged = f"SELECT g, {name}Merge(st) AS v FROM states GROUP BY g"
    assert_close(run_rows(merged, tmp_path / "states.parquet", batch_rows=7), expected, sql)


@pytest.mark.parametrize(
    "value", every(3, ["x * (1::HUGEINT << 100) + 1", "x::DECIMAL(30, 4)", "to_days(x)", "md5(x::VARCHAR)::UUID",
              "[x, NULL]", "{a: x, b: 'q''\\\\,'}",
              "x::VARCHAR::BLOB", "make_timestamp_ns(x)", "b::VARCHAR::ENUM('true', 'false')"])
)  # fmt: skip
def test_a_state_of_any_type_survives_arrow_and_parquet(value, tmp_path):
    rows, con = make_rows(random.Random(1), 20), oracle()
    con.register("t", rows)
    parquet.write_table(
        ubik_duck.stream(f"SELECT g, maxState({value}) AS st FROM t GROUP BY g", rows).arrow(), tmp_path / "s.parquet"
    )
    con.read_parquet(str(tmp_path / "s.parquet")).create_view("states")
    assert ubik_duck.sql(con, "SELECT maxMerge(st)::VARCHAR FROM states").fetchall() == query(
        con, f"SELECT max({value})::VARCHAR FROM t"
    )


def test_merge_checks_its_state_and_takes_its_parameters():
    con = oracle()

    def merged(merge, *states):
        union = " UNION ALL ".join(f"SELECT {state} AS st FROM range(11) r(x)" for state in states)
        return ubik_duck.sql(con, f"SELECT {merge} FROM ({union})").fetchall()[0][0]

    assert merged("quantileMerge(st)", "quantileState(x, 0.9)") == 9
    assert merged("quantileMerge(0.2)(st)", "quantileState(x, 0.9)", "quantileState(0.1)(x)") == 2
    assert merged("sumResampleMerge(0, 4, 2)(st)", "sumResampleState(x, x, 0, 4, 2)") == [1, 5]
    refusal("ILLEGAL_TYPE_OF_ARGUMENT", merged, "sumResampleMerge(0, 6, 2)(st)", "sumResampleState(x, x, 0, 4, 2)")
    refusal("ILLEGAL_TYPE_OF_ARGUMENT", merged, "sumMerge(st)", "sumState(x)", "maxState(x)")
    assert (
        "sumMerge cannot merge a state of avg"
        in refusal("ILLEGAL_TYPE_OF_ARGUMENT", merged, "sumMerge(st)", "avgState(x)").message
    )


@pytest.mark.parametrize(
    ("call", "code", "words"),
    [
        ("sumIf(x)", "ILLEGAL_TYPE_OF_ARGUMENT", "condition missing"),
        ("sumArray(x)", "ILLEGAL_TYPE_OF_ARGUMENT", "takes lists"),
        ("sumIff(x, b)", "UNKNOWN_AGGREGATE_FUNCTION", "Did you mean sumIf?"),
        ("sumResample(x, x, 0, x, 1)", "NUMBER_OF_ARGUMENTS_DOESNT_MATCH", "constants"),
        ("sumResample(0, 1048577, 1)(x, x)", "ARGUMENT_OUT_OF_BOUND", "1,048,576"),
        ("quantileIf(x, 1.5, b)", "ARGUMENT_OUT_OF_BOUND", "quantile"),
    ],
)
def test_errors_name_the_likely_mistake(call, code, words):
    assert words in str(refusal(code, ubik_duck.validate, f"SELECT {call} FROM t", make_rows(random.Random(1), 1)))


def test_lists_of_unequal_length_make_a_bad_row():
    rows = [{"a": [1, 2], "b": [3, 4]}, {"a": [9], "b": [9, 9]}]
    assert "equal length" in refusal("BAD_ROW", run_rows, "SELECT arg_maxArray(a, b) FROM t", rows).message
    assert run_rows("SELECT arg_maxArray(a, b) FROM t", rows, on_error="skip") == [(2,)]


def test_a_one_off_query_keeps_arrival_order_on_many_threads():
    con = oracle()
    con.execute("SET threads = 4; CREATE TABLE t AS SELECT i FROM range(600000) r(i)").fetchall()
    sql = "SELECT listIf(i, i % 100000 = 0), lastOrNull(i), skewnessIf(i, i < 3) FROM t"
    assert ubik_duck.sql(con, sql).fetchall() == [(list(range(0, 600_000, 100_000)), 599_999, 0.0)]
    assert ubik_duck.sql(con, "SELECT sumOrDefault(i) OVER (ORDER BY i) FROM t WHERE i < 3").fetchall() == [
        (0,),
        (1,),
        (3,),
    ]
