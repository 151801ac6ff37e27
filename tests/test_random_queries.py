"""Generated queries agree with DuckDB over the rows that were not late, at any batch size and across a restart."""

import json
import os
import random

import pyarrow as pa
import pytest
from plain_text import stream_with_restart
from support import assert_close, at, in_any_order, oracle, rows_of

NAMES = pa.table({"k": ["a", "b"], "label": ["Ant", "Bee"]})
SOURCES = [
    "{e}",
    "(SELECT * REPLACE (v + 1 AS v) FROM {e} WHERE u <> 3)",
    "(SELECT * EXCLUDE (v), unnest([v, u]) AS v FROM {e})",
    "(SELECT e.* REPLACE (label AS k) FROM {e} e LEFT JOIN names n ON e.k = n.k)",
    "(FROM {e} SEMI JOIN names USING (k))",
]
KEYS = ["k", "u % 2", "v > 4", "coalesce(k, 'none')"]
FILTERS = ["true", "v > 2", "k IS NOT NULL", "u IN (1, 2, 5) OR v IS NULL"]
# Each aggregate, and DuckDB's spelling where that differs.
AGGREGATES = [
    *(
        "count(*)",
        "sum(v)",
        "avg(v)",
        "min(k)",
        "stddev(v)",
        "median(v)",
        "count(DISTINCT u)",
        "bit_xor(u)",
        "histogram(k)",
    ),
    *(
        "sum(v) FILTER (WHERE u > 2)",
        "list(v ORDER BY id, v)",
        "max(v) - min(u)",
        "first(u ORDER BY id DESC)",
        "covar_pop(u, v)",
    ),
    ("sumIf(v, u < 3)", "sum(v) FILTER (WHERE u < 3)"),
    ("countMap(k)", "coalesce(histogram(k)::MAP(VARCHAR, BIGINT), MAP {})"),
    ("maxOrDefault(v)", "coalesce(max(v), 0)"),
    ("approx_count_distinct(u)", "count(DISTINCT u)"),
]
ORDERED = [
    ("last(u)", "last(u ORDER BY id)"),
    ("arg_max(id, v)", "first(id ORDER BY v DESC, id) FILTER (WHERE v IS NOT NULL)"),
]


def window(rng, delay):
    """A window, and the oracle's table of each row in each window that it is not late for."""
    kind, step = rng.choice(["TUMBLE", "HOP", "CUMULATE"]), rng.choice([3, 5, 10])
    size = {"TUMBLE": step, "HOP": rng.randint(2, 25), "CUMULATE": step * 3}[kind]
    lengths = [step] if kind == "TUMBLE" else [step, size]
    start = (
        f"time_bucket(to_seconds({size}), ts)"
        if kind == "CUMULATE"
        else f"time_bucket(to_seconds({step}), ts) - to_seconds({step} * i)"
    )
    end = f"window_start + to_seconds({f'{step} * (i + 1)' if kind == 'CUMULATE' else size})"
    placed = f"""(SELECT * EXCLUDE (i), {start} AS window_start, {end} AS window_end
        FROM timed, range({3 if kind == "CUMULATE" else 10}) r(i)
        WHERE ts < window_end AND (window_end > greatest - to_seconds({delay})) IS NOT FALSE)"""
    return kind, ", ".join(f"INTERVAL {length} SECOND" for length in lengths), placed


def generate(rng, delay):
    """A streaming query and its oracle."""
    kind, lengths, placed = window(rng, delay) if rng.random() < 0.75 else (None, None, "timed")
    keys, source, condition = rng.sample(KEYS, rng.randint(0, 2)), rng.choice(SOURCES), rng.choice(FILTERS)
    chosen = rng.sample(AGGREGATES + ORDERED * (kind != "HOP"), rng.randint(1, 3))
    grouping = [f"{rng.choice(['ROLLUP', 'CUBE'])} ({', '.join(keys)})"] if keys and rng.random() < 0.2 else keys
    bounds, having = ["window_start", "window_end"] * bool(kind), rng.choice(["true", "true", "count(*) > 1"])
    within = "PARTITION BY window_end" * bool(kind)
    outer = rng.choice(
        [
            "FROM ({})",
            "FROM ({})",
            f"FROM ({{}}) QUALIFY rank() OVER ({within} ORDER BY n DESC) <= 2",
            f"SELECT *, n / sum(n) OVER ({within}) FROM ({{}})",
            f"SELECT {', '.join([*bounds, 'max(n)', 'count(a0)'])} FROM ({{}}) GROUP BY ALL",
            "SELECT DISTINCT n FROM ({})",
        ]
    )
    in_from = kind and rng.random() < 0.4

    def spelled(table, groups, side):
        calls = [f"{call if isinstance(call, str) else call[side]} AS a{i}" for i, call in enumerate(chosen)]
        items = [*bounds, *(f"{key} AS k{i}" for i, key in enumerate(keys)), "count(*) AS n", *calls]
        inner = f"SELECT {', '.join(items)} FROM {source.format(e=table)} WHERE {condition} GROUP BY {', '.join(groups + grouping) or '()'}"
        return outer.replace("{}", f"{inner} HAVING {having}")

    table, groups = (
        (f"{kind}(events, ts, {lengths})", bounds) if in_from else ("events", [f"{kind}(ts, {lengths})"] * bool(kind))
    )
    return spelled(table, groups, 0), spelled(placed, bounds, 1)


@pytest.mark.parametrize("seed", range(int(os.environ.get("UBIK_SEEDS", 60))))
def test_a_generated_query(seed, tmp_path):
    rng = random.Random(seed)
    delay = rng.choice([0, 4, 60])
    rows = [
        at(
            50 + i - rng.choice([0, 0, 3, 12]),
            id=i,
            k=rng.choice(["a", "b", "c", None]),
            u=rng.randint(1, 6),
            v=rng.choice([None, *range(9)]),
        )
        for i in range(40)
    ]
    sql, oracle_sql = generate(rng, delay)
    con = oracle()
    con.register("names", NAMES)
    con.register("events", pa.Table.from_pylist(rows))
    con.execute("""CREATE TABLE timed AS SELECT *, max(ts) OVER (ORDER BY id ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW) AS greatest
        FROM (SELECT * REPLACE (ts::TIMESTAMP AS ts) FROM events)""").fetchall()
    options = {"watermark_delay": f"{delay}s", "batch_rows": rng.randint(4, 40), "tables": {"names": NAMES}}
    got = stream_with_restart(sql, list(map(json.dumps, rows)), tmp_path, rng.randint(8, 40), **options)
    assert_close(in_any_order(rows_of(got)), in_any_order(rows_of(con.sql(oracle_sql).to_arrow_table())), sql)
