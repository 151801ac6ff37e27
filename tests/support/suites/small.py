"""The suites `small` and `one-off`: a stream e and a table n, so small that only planning takes time."""

import functools

import pyarrow as pa

import ubik_duck

from .. import oracle, rows_of

EVENTS = pa.table({"id": range(6), "k": ["b", "a", "c", None, "a", "b"], "v": [0, 3, 2, 1, 0, 3]})
NAMES = pa.table({"k": ["a", "b", "z"], "rn": [1, 2, 1]})


@functools.cache
def connection():
    con = oracle()
    con.register("e", EVENTS)
    con.register("n", NAMES)
    return con


def result_of(sql):
    return ubik_duck.stream(sql, EVENTS, tables={"n": NAMES}, batch_rows=4).arrow()


def assert_as_duckdb(got, sql):
    expected = connection().sql(sql).to_arrow_table()
    assert got.column_names == expected.column_names
    assert list(map(repr, rows_of(got))) == list(map(repr, rows_of(expected)))


def streamed(case, folder):
    assert_as_duckdb(result_of(case.sql), case.oracle)


def one_off(case, folder):
    assert_as_duckdb(ubik_duck.sql(connection(), case.sql).to_arrow_table(), case.oracle)
