import math
import random
import sys

import pyarrow as pa
import pytest
from support import every, oracle, query, run_rows

from ubik_duck.udaf import sketches

LEVELS = [0, 0.001, 0.1, 0.25, 0.5, 0.77, 0.9, 0.99, 1]


@pytest.mark.slow
def test_distinct_counts_are_within_one_percent_and_the_same_on_every_split():
    rows = oracle().sql("SELECT i % 12 AS g, i AS x FROM range(600000) r(i)").to_arrow_table()
    sql = "SELECT approx_count_distinct(x) FROM t GROUP BY g"
    counts = run_rows(sql, rows)
    assert math.sqrt(sum((count / 50_000 - 1) ** 2 for (count,) in counts) / len(counts)) < 0.01
    assert run_rows(sql, rows, batch_rows=17_001) == counts


@pytest.mark.parametrize(
    "value",
    ["x", "x / 7", "repeat('a', x)", "[x]", "{a: x}", "to_timestamp(x)", "x::HUGEINT << 80", "(x / 8)::DECIMAL(9, 3)"],
)
def test_small_distinct_counts_of_any_type_are_exact(value):
    rows = pa.table({"x": [*range(1000), *range(500)]})
    assert run_rows(f"SELECT approx_count_distinct({value}) FROM t", rows, batch_rows=400) == [(1000,)]


@pytest.mark.parametrize(
    "draw",
    every(
        3,
        [
            lambda rng: rng.lognormvariate(0, 3),
            lambda rng: rng.choice([0.0, rng.gauss(0, 5)]),
            lambda rng: rng.choice([-1, 1]) * 10 ** rng.uniform(-323, 308),
            lambda rng: rng.randrange(1, 20_000) * 5e-324,
            lambda rng: rng.uniform(0.9, 1) * sys.float_info.max,
        ],
    ),
)
def test_quantiles_are_within_their_bound(draw):
    rng, con = random.Random(3), oracle()
    con.register("t", rows := pa.table({"x": [draw(rng) for _ in range(3000)]}))
    sql = f"SELECT approx_quantile(x, {LEVELS}) FROM t"
    ((got,),), ((exact,),) = run_rows(sql, rows), query(con, sql.replace("approx_", ""))
    assert all(value == truth or abs(value / truth - 1) <= 0.0099 for value, truth in zip(got, exact, strict=True))
    assert (got[0], got[-1]) == (exact[0], exact[-1])
    assert run_rows(sql, rows, batch_rows=701) == [(got,)]


def test_the_extremes_are_exact_even_if_doubles_cannot_hold_them():
    assert run_rows("SELECT approx_quantile(x, [0, 1]) FROM t", pa.table({"x": [2**62 + 1, 2**62 + 2, 2**62 + 3]})) == [
        ([2**62 + 1, 2**62 + 3],)
    ]
    assert run_rows("SELECT approx_quantile(x, [0, 0.5, 1]) FROM t", pa.table({"x": [math.inf, 1, -math.inf]})) == [
        ([-math.inf, 1, math.inf],)
    ]


@pytest.mark.skipif(not sketches.compiled, reason="needs the compiled module")
@pytest.mark.parametrize("distinct", [1, 7, 8, 100, 1535, 1536, 1537, 3073, 50_000])
def test_a_sketch_from_compiled_coupons_is_datasketches_own(distinct, monkeypatch):
    rng = random.Random(distinct)
    values = [0, -1, 2**63 - 1, *(rng.getrandbits(64) - 2**63 for _ in range(distinct))][:distinct]
    values = pa.array([7, *values, *rng.choices(values, k=2000)])[1:]
    ours = sketches._hll_update(values)
    monkeypatch.setattr(sketches, "compiled", None)
    theirs = sketches._hll_update(values)
    if distinct > 1536:
        assert ours[-(2**14) :] == theirs[-(2**14) :]  # the registers
    else:
        head = len(theirs) - 4 * distinct
        assert ours[:head] == theirs[:head]
        assert sorted(memoryview(ours[head:]).cast("I")) == sorted(memoryview(theirs[head:]).cast("I"))
    estimates = map(sketches._hll_estimate, (ours, theirs, sketches._hll_merge([ours, theirs])))
    assert len(set(estimates)) == 1
