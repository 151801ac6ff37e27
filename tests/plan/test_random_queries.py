"""Generated queries agree with DuckDB over the rows that were not late, at any batch size and across a restart."""

import contextlib
import json
import os
import random

import duckdb
import pyarrow as pa
import pytest
from support import assert_close, at, every, in_any_order, oracle, rows_of
from support.cases import stream_with_restart

import ubik_duck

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


@pytest.mark.parametrize("seed", every(60, range(int(os.environ.get("UBIK_SEEDS", 60)))))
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


# Queries with no window, whose oracle is the same text. Aliases are drawn from the columns' names, so that they clash.
CLASHING = ["k", "u", "v", "n", "x"]
TERMS = [
    "u",
    "v",
    "u % 2",
    "coalesce(v, 0)",
    "v::double",
    "v::DOUBLE",
    "j.A::INT",
    "j.a::INT",
    "s.P",
    "s.p",
    "E.u",
    "u + u",
]
FRAMES = [
    *(
        "",
        "ROWS UNBOUNDED PRECEDING",
        "ROWS BETWEEN 1 PRECEDING AND 1 FOLLOWING",
        "GROUPS 1 PRECEDING",
        "RANGE 2 PRECEDING",
    ),
    *(
        f"ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING EXCLUDE {what}"
        for what in ("TIES", "GROUP", "CURRENT ROW")
    ),
]
CALLS = [
    *("sum({})", "max({})", "count(DISTINCT {})", "(SELECT min({}))", "list({} ORDER BY id DESC)", "bit_and(NULL)"),
    *("quantile_disc({}, 0.25 ORDER BY id DESC)", "quantile_cont({}, 1 / 4)", "first({} ORDER BY u, id DESC)"),
]


def grouped(rng):
    (key, total), term = rng.sample(CLASHING, 2), rng.choice(TERMS)
    by = rng.choice(["1", "ALL", term, f"ROLLUP ({term})", f"{term}, k", f"{key}, {term}"])
    extra = ", grouping() AS g" if "ROLLUP" in by else ""
    items = f"{term} AS {key}, {rng.choice(CALLS).format(rng.choice(TERMS))} AS {total}, count(*) AS c{extra}"
    name = rng.choice([key, total, "c"])
    later = rng.choice(
        ["", f"HAVING {name} IS NOT NULL", f"QUALIFY rank() OVER (ORDER BY c) < 3 AND {name} IS NOT NULL"]
    )
    return f"SELECT {items} FROM e {rng.choice(['', f'WHERE {key} IS NOT NULL'])} GROUP BY {by} {later}"


def ranked(rng):
    """With ties in its order, and only functions to which their order is nothing."""
    frame = rng.choice(FRAMES)
    by_peers = ["rank()", "dense_rank()", "cume_dist()"] + (
        ["sum(v)"] if "ROWS" not in frame or "EXCLUDE" in frame else []
    )
    over = f"{rng.choice(by_peers)} OVER (PARTITION BY {{window}} ORDER BY u {frame}) AS r"
    return f"SELECT id, {over} FROM e"


def deduplicated(rng):
    name = rng.choice(["u", "n", "rn"])
    numbered = f"SELECT id, k, u AS w, row_number() OVER (PARTITION BY {rng.choice(['k', 'u % 3'])}{{arrival}}) AS {name} FROM e"
    return rng.choice(
        [
            f"{numbered} QUALIFY {name} = 1",
            f"FROM ({numbered}) WHERE {name} {rng.choice(['= 1', '< 2', '<= 2', '= 1 OR w = 2'])}",
            f"SELECT a.* FROM ({numbered}) a JOIN (SELECT 1 AS {name}) r ON true WHERE {rng.choice('ar')}.{name} = 1",
            "SELECT DISTINCT ON (COLUMNS('^[ku]$')) id FROM e ORDER BY id",
            "SELECT DISTINCT k FROM e ORDER BY id",
        ]
    )


def chained(rng):
    steps = [
        f"c{i + 1} AS (SELECT id, greatest({rng.choice('uv')}, u) AS u, u + v AS v FROM c{i})"
        for i in range(rng.randint(1, 18))
    ]
    return f"WITH c0 AS (FROM e), {', '.join(steps)} SELECT u, sum({' + '.join(['v'] * rng.randint(1, 250))}) FROM c{len(steps)} GROUP BY u"


@pytest.fixture(scope="module")
def tables():
    rng, con = random.Random(0), oracle()
    rows = [
        {"id": i, "k": rng.choice(["a", "b", None]), "u": rng.randint(1, 4), "v": rng.choice([None, *range(5)])}
        for i in range(24)
    ]
    con.register("plain", pa.Table.from_pylist(rows))
    more = "json_object('A', u, 'a', 100 + id % 2) AS j, {p: u % 3} AS s, TIMESTAMP '2026-01-01' + to_seconds(id) AS ts"
    con.execute(f"CREATE TABLE e AS SELECT *, {more} FROM plain; SET arrow_lossless_conversion = true").fetchall()
    source = con.sql("FROM e").to_arrow_table()
    con.execute("SET arrow_lossless_conversion = false").fetchall()
    return con, source


@pytest.mark.parametrize("seed", every(12, range(int(os.environ.get("UBIK_SEEDS", 80)))))
def test_names_ties_and_depth_mean_what_they_do_in_duckdb(seed, tables):
    (con, source), rng = tables, random.Random(seed)
    while True:
        sql = rng.choice([grouped, grouped, grouped, ranked, ranked, deduplicated, deduplicated, chained])(rng)
        spelled = sql.replace("{arrival}", " ORDER BY id").replace("{window}", "time_bucket(INTERVAL 10 SECOND, ts)")
        with contextlib.suppress(duckdb.BinderException):
            expected = con.sql(spelled).to_arrow_table()
            break
    sql = sql.replace("{arrival}", "").replace("{window}", "TUMBLE(ts, INTERVAL 10 SECOND)")
    got = ubik_duck.stream(sql, source, batch_rows=rng.choice([None, 10])).arrow()
    assert got.schema == expected.schema, sql
    assert_close(in_any_order(rows_of(got)), in_any_order(rows_of(expected)), sql)
