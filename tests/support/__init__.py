"""Helpers that the tests share."""

import collections
import json
import math
import subprocess
import sys
import time
from decimal import Decimal
from pathlib import Path

import duckdb
import pytest

import ubik_duck

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests" / "cases"
UBIK = [sys.executable, "-m", "ubik_duck"]


def oracle():
    con = duckdb.connect()
    con.execute("SET TimeZone = 'UTC'; SET threads = 1").fetchall()
    return con


def rows_of(table):
    return [tuple(row) for row in zip(*(column.to_pylist() for column in table.columns), strict=True)]


def query(con, sql):
    return rows_of(con.sql(sql).to_arrow_table())


def close(a, b):
    """Equal, with floats to 1e-9."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(close(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(close, a, b))
    if float in (type(a), type(b)) and all(isinstance(x, int | float | Decimal) for x in (a, b)):
        return math.isclose(a, b, rel_tol=1e-9, abs_tol=1e-9) or (math.isnan(a) and math.isnan(b))
    return a == b


def assert_close(got, expected, note=""):
    if not close(got, expected):
        assert got == expected, note


def every(step, cases):
    """Return parameters of which `make test` takes one in `step`, and `make test-all` the rest too."""

    def marked(case, marks):
        if isinstance(case, type(pytest.param())):
            return pytest.param(*case.values, id=case.id, marks=[*case.marks, *marks])
        return pytest.param(*case if isinstance(case, tuple) else [case], marks=marks)

    return [marked(case, [pytest.mark.long] if i % step else []) for i, case in enumerate(cases)]


def in_any_order(rows):
    def rounded(value):
        return f"{value + 0.0:.6g}" if isinstance(value, float) else repr(value)

    return sorted(rows, key=lambda row: [rounded(value) for value in row])


def folded(changes):
    """The rows that are left, sorted, of some with `_op` first. A delete must find its row."""
    copies = collections.Counter()
    for op, *row in changes:
        copies[tuple(row)] += {"insert": 1, "delete": -1}[op]
        assert copies[tuple(row)] >= 0, f"{row} is deleted, and is not there"
    return sorted(copies.elements(), key=repr)


def compacted(messages):
    """The rows that a topic's messages leave. A keyed one must change what its key has."""
    if not any(key for key, _ in messages):
        return folded(row.values() for _, row in messages)
    latest = {}
    for key, row in messages:
        assert latest.get(repr(key)) != row, f"{key} is sent {row} again"
        latest[repr(key)] = row
    return sorted((tuple(row.values()) for row in latest.values() if row), key=repr)


def append(path, rows):
    with open(path, "a") as file:
        file.writelines((row if isinstance(row, str) else json.dumps(row, default=str)) + "\n" for row in rows)
    return str(path)


def read_ndjson(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def at(second, **fields):
    """A row with an event time."""
    return {"ts": f"2026-01-01 {second // 3600:02}:{second // 60 % 60:02}:{second % 60:02}", **fields}


def flags(options):
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, bool):
            yield flag if value else flag.replace("--", "--no-")
        else:
            yield from (flag, json.dumps(value) if isinstance(value, dict) else value)


def ubik(*args, **kwargs):
    return subprocess.run([*UBIK, *map(str, args)], capture_output=True, text=True, timeout=120, **kwargs)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def refusal(code, function, *args, **kwargs):
    with pytest.raises(ubik_duck.UbikError) as caught:
        function(*args, **kwargs)
    assert caught.value.code == code, str(caught.value)
    return caught.value


def run_rows(sql, source, **options):
    return rows_of(ubik_duck.stream(sql, source, **options).arrow())


_SAMPLE_CALLS = {
    **dict.fromkeys(("bool_and", "bool_or", "count_if"), ("b",)),
    **dict.fromkeys(("bit_and", "bit_or", "bit_xor", "sum_no_overflow"), ("x",)),
    "approx_top_k": ("x, 3",),
    "bitstring_agg": ("x, -4, 7",),
    "decimal_average": ("x::DECIMAL(9,2)",),
    "histogram_exact": ("x, [0,2]",),
    "lttb": ("x::DOUBLE, y, 3",),
    "variant_group_object": ("i::VARCHAR, x::VARIANT",),
    "windowFunnel": ("x, b, y>1000.5, 2",),
    "retention": ("b, x>3",),
}


def calls_of(entry):
    """Arguments that a base takes, over an integer x, a double y, a boolean b and a unique i."""
    level = ", 0.3" * min(entry.parameters)
    return _SAMPLE_CALLS.get(entry.name) or (
        ("y, x", "x, y") if entry.arguments == (2,) else (f"x{level}", f"y{level}")
    )
