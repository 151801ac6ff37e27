"""Seeded queries that nest subqueries, joins of every kind and recursion, against DuckDB after every commit."""

import collections
import itertools
import os
import random

import duckdb
import pytest
from support import append, every, oracle, query, rows_of

import ubik_duck

SCHEMA = "k BIGINT, v BIGINT"
DEPTH = 3


class Queries:
    """Each relation has the columns k and v, and leaves no tie between rows that differ."""

    def __init__(self, rng):
        self._rng, self._numbers = rng, itertools.count()

    def _one_of(self, *makers):
        return self._rng.choice(makers)()

    def _alias(self):
        return f"t{next(self._numbers)}"

    def relation(self, depth, outer=()):
        """Return a SELECT that may refer to the tables of those around it."""
        pick, own = self._rng.choice, self._alias()
        rows, visible = self._joined(depth, own, outer)
        value, where = self._value(depth, [*visible, *outer]), self._condition(depth, visible, outer)
        body = f"FROM {rows} WHERE {where}"
        return self._one_of(
            lambda: f"SELECT {own}.k, {value} AS v {body}",
            lambda: f"SELECT {pick(visible)}.k, {value} AS v {body}",
            lambda: f"SELECT DISTINCT {own}.k, {pick(visible)}.v {body}",
            lambda: f"SELECT {own}.k, sum({own}.v)::BIGINT AS v {body} GROUP BY {own}.k",
            lambda: f"SELECT {own}.k, count(*) AS v {body} GROUP BY 1 HAVING count(*) <= {self._scalar(depth, outer)}",
            lambda: f"SELECT {own}.k, {own}.v {body} ORDER BY 2 DESC, 1 LIMIT 2",
            lambda: f"SELECT {own}.k, rank() OVER (PARTITION BY {own}.k ORDER BY {own}.v) AS v {body}",
            lambda: f"SELECT {own}.k, {own}.v {body} {pick(['UNION', 'UNION ALL', 'EXCEPT'])} FROM {pick('abc')}",
        )

    def _table(self, depth, outer=()):
        if not depth or self._rng.random() < 0.7:
            return self._rng.choice("aabbc")
        step = f"SELECT e.v, r.v FROM r JOIN {self._rng.choice('ab')} e USING (k)"
        return self._one_of(
            *[lambda: f"({self.relation(depth - 1, outer)})"] * 3,
            lambda: f"(WITH RECURSIVE r(k, v) AS (FROM {self._table(depth - 1)} UNION {step}) FROM r)",
        )

    def _joined(self, depth, own, outer):
        pick, first, other = self._rng.choice, f"{self._table(depth)} {own}", self._alias()
        if self._rng.random() < 0.5:
            return first, [own]
        same, near = f"{own}.k = {other}.k", f"{other}.v BETWEEN {own}.v - 1 AND {own}.v"
        on = pick([same, near, f"{same} AND {near}", f"({same} AND {own}.v > 1) OR ({same} AND {other}.v < 2)"])
        kind = pick(["INNER", "LEFT"] if outer else ["INNER", "LEFT", "RIGHT", "FULL"])
        return self._one_of(
            lambda: f"{first} {kind} JOIN {self._table(depth)} {other} ON {on}",
            lambda: f"{first}, {self._table(depth)} {other}",
            lambda: f"(SELECT range AS k, range % 2 AS v FROM range(3)) {other} LEFT JOIN {first} ON {on}",
            lambda: f"{first} {pick(['', 'LEFT'])} JOIN LATERAL ({self._subquery(depth, [own])}) {other} ON true",
        ), [own, other]

    def _subquery(self, depth, outer):
        return self.relation(depth - 1, outer) if depth else f"FROM {self._rng.choice('abc')}"

    def _scalar(self, depth, outer):
        call, own = self._rng.choice(["max(v)", "count(*)", "min(k)"]), self._alias()
        if self._rng.random() < 0.4:
            return f"(SELECT {call} FROM ({self._subquery(depth, outer)}))"
        where = self._condition(max(depth - 1, 0), [own], outer) if depth else self._tie([own], outer)
        return f"(SELECT {call} FROM {self._rng.choice('abc')} {own} WHERE {where})"

    def _value(self, depth, visible):
        return self._scalar(depth, visible) if depth and self._rng.random() < 0.25 else f"{self._rng.choice(visible)}.v"

    def _tie(self, visible, outer):
        pick = self._rng.choice
        if not outer or self._rng.random() < 0.2:
            return pick(["true", f"{pick(visible)}.v <> 1"])
        inner, other = pick(visible), pick(outer)
        return pick([*[f"{inner}.k = {other}.k"] * 3, f"{inner}.k = {other}.v + 1", f"{inner}.v < {other}.v"])

    def _condition(self, depth, visible, outer):
        pick, tie, seen = self._rng.choice, self._tie(visible, outer), [*visible, *outer]
        if not depth or self._rng.random() < 0.3:
            return tie
        value, negated = f"{pick(visible)}.{pick('kv')}", pick(["", "NOT"])
        test = self._one_of(
            lambda: f"{value} >= {self._scalar(depth, seen)}",
            lambda: f"{negated} EXISTS ({self._subquery(depth, seen)})",
            lambda: f"{value} {negated} IN (SELECT k FROM ({self._subquery(depth, seen)}))",
            lambda: f"{value} {pick(['> ANY', '<= ALL'])} (SELECT v FROM ({self._subquery(depth, seen)}))",
        )
        return f"{tie} AND {pick([test, test, f'({test} OR {value} = 2)'])}"


def runnable_query(rng, con):
    """Return a query that DuckDB runs. It does not decorrelate every outer join."""
    while True:
        sql = Queries(rng).relation(DEPTH)
        try:
            con.execute(sql).fetchall()
        except duckdb.Error:
            continue
        if len(sql) < 1500:
            return sql


@pytest.mark.slow
@pytest.mark.parametrize("seed", every(30, range(int(os.environ.get("SEEDS", 60)))))
def test_nested_queries_equal_duckdb_after_every_commit(seed, tmp_path):
    rng, con, result = random.Random(seed), oracle(), collections.Counter()
    rows = {
        name: [{column: rng.choice([None, 0, 1, 1, 2, 2, 3]) for column in "kv"} for _ in range(count)]
        for name, count in zip("abc", (7, 6, rng.choice([0, 3])), strict=True)
    }
    written = dict.fromkeys(rows, 0)

    def fill(counts):
        for name in rows:
            con.execute(f"CREATE OR REPLACE TABLE {name} ({SCHEMA})")
            for row in rows[name][: counts.get(name, 0)]:
                con.execute(f"INSERT INTO {name} VALUES ($k, $v)", row)

    def compare(counts):
        fill(counts)
        assert +result == collections.Counter(query(con, sql)), f"{sql} after {counts}"
        assert not -result, sql

    fill({name: len(own) for name, own in rows.items()})
    sql = runnable_query(rng, con)
    streams = {name: append(tmp_path / f"{name}.ndjson", []) for name in rows}
    options = {"streams": {name: {"source": path, "schema": SCHEMA} for name, path in streams.items()}, "batch_rows": 3}
    for most in (rng.choice([0, 2]), 4, 7):
        for name, path in streams.items():
            more = rows[name][written[name] :][: most if most == 7 else rng.randint(0, most)]
            append(path, more)
            written[name] += len(more)
        with ubik_duck.stream(sql, checkpoint=tmp_path / "job.duckdb", emit="changes", **options) as stream:
            for batch in stream:
                for op, *row in rows_of(batch):
                    result[tuple(row)] += 1 if op == "insert" else -1
                compare(
                    {key: each.counts.get("rows_in", 0) for key, each in stream._run.store.progress.streams.items()}
                )
        compare(written)
    assert collections.Counter(rows_of(ubik_duck.stream(sql, **options).arrow())) == +result, sql
