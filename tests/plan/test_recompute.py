"""The rule of last resort: by what keys it runs a step again, and what it says of that."""

import json
import re
import warnings

import pyarrow as pa
import pytest
from support import CASES, append, every, folded, in_any_order, oracle, query, refusal, rows_of

import ubik_duck

SAMPLES = json.loads((CASES / "subqueries.json").read_text())
TABLES = {name: pa.Table.from_pylist(rows) for name, rows in SAMPLES["tables"].items()}


def answer(sql):
    con = oracle()
    for name, rows in TABLES.items():
        con.from_arrow(rows).create(name)
    return in_any_order(query(con, sql))


@pytest.mark.parametrize("sql", every(5, [pytest.param(each["sql"], id=each["name"]) for each in SAMPLES["queries"]]))
def test_samples_give_duckdbs_answer(sql):
    assert in_any_order(rows_of(ubik_duck.stream(sql, streams=TABLES).arrow())) == answer(sql)
    changes = ubik_duck.stream(sql, streams=TABLES, emit="changes", batch_rows=1).arrow()
    left = folded((change[0], repr(change[1:])) for change in rows_of(changes))
    assert sorted(text for (text,) in left) == sorted(map(repr, answer(sql)))


@pytest.mark.parametrize(
    ("sql", "again"),
    [
        ("FROM a WHERE v > (SELECT avg(w) FROM b WHERE b.k = a.k)", "for each k that a batch touches"),
        (
            "FROM a WHERE v > (FROM b SELECT avg(w) WHERE k = a.k AND w = v + 1)",
            r"for each k, \(v \+ 1\) that a batch touches",
        ),
        ("FROM a, b WHERE (a.k = b.k AND w > 2) OR (a.k = b.k AND v > 2)", "for each k that a batch touches"),
        ("FROM a, LATERAL (FROM b WHERE b.k = a.k LIMIT 1)", "for each k that a batch touches"),
        (
            "FROM a WHERE k NOT IN (SELECT k FROM b)",
            "for each row that a batch touches, and in full whenever arrange_2 changes",
        ),
        ("FROM a WHERE v > (SELECT avg(w) FROM b WHERE b.k = a.k OR w = 2)", "for each row .*, and in full .*"),
        ("FROM a FULL JOIN b ON v < w", "in full whenever arrange_1 or arrange_2 changes"),
    ],
)
def test_explain_says_on_what_a_step_runs_again(sql, again):
    plan = ubik_duck.stream(sql, streams=TABLES, emit="changes").explain()
    assert re.search(rf"^recompute_1 .* runs again {again}\.$", plan, re.MULTILINE), plan


def test_a_commit_runs_only_the_keys_that_it_touches():
    """A volatile function shows which rows were computed again."""
    sql = "SELECT k, (SELECT count(*) + random() FROM b WHERE b.k = a.k) AS n FROM a"
    streams = {"a": pa.table({"k": range(5)}), "b": pa.table({"k": range(5)})}
    changes = rows_of(ubik_duck.stream(sql, streams=streams, emit="changes", batch_rows=1).arrow())
    assert max(sum(op == "insert" and k == key for op, k, _ in changes) for key in range(5)) <= 2


def test_a_followed_job_warns_of_a_step_that_runs_in_full(tmp_path):
    streams = {name: append(tmp_path / f"{name}.ndjson", rows) for name, rows in SAMPLES["tables"].items()}
    with pytest.warns(UserWarning, match="recompute_1.* runs again over all its rows"):
        ubik_duck.stream("FROM a WHERE k NOT IN (SELECT k FROM b)", streams=streams, follow=True).close()
    with warnings.catch_warnings(action="error"):
        ubik_duck.stream("FROM a WHERE k NOT IN (SELECT k FROM b)", streams=streams).close()
        ubik_duck.stream("FROM a, LATERAL (FROM b WHERE b.k = a.k)", streams=streams, follow=True).close()


@pytest.mark.parametrize(
    "sql",
    every(
        2,
        [
            "SELECT id FROM a WHERE k NOT IN (SELECT k FROM b)",
            "SELECT id FROM a WHERE k IN (SELECT k FROM b)",
            "SELECT id FROM a WHERE v > (SELECT avg(w) FROM b WHERE k = a.k)",
            "SELECT id, (SELECT max(k) FROM b) FROM a",
        ],
    ),
)
@pytest.mark.parametrize("first", "ab")
def test_a_stream_may_be_empty_at_first(tmp_path, sql, first):
    streams, changes = {name: append(tmp_path / f"{name}.ndjson", []) for name in "ab"}, []
    for name in (first, "ab".replace(first, "")):
        append(streams[name], SAMPLES["tables"][name])
        changes += rows_of(
            ubik_duck.stream(sql, streams=streams, checkpoint=tmp_path / "job.duckdb", emit="changes").arrow()
        )
    assert in_any_order(folded(changes)) == answer(sql)


def test_a_sample_runs_without_a_checkpoint(tmp_path):
    for sql in ("SELECT id FROM a USING SAMPLE 2 ROWS", "SELECT id FROM a TABLESAMPLE 2 ROWS"):
        assert len(ubik_duck.stream(sql, streams=TABLES, batch_rows=1).rows()) == 2
        refusal("DETERMINISM_NOT_SUPPORTED", ubik_duck.stream, sql, streams=TABLES, checkpoint=tmp_path / "job.duckdb")


def test_a_mistake_in_a_subquery_is_named():
    sql = "FROM a WHERE v > (SELECT avg(nope) FROM b WHERE b.k = a.k)"
    assert "nope" in refusal("BIND_ERROR", ubik_duck.stream, sql, streams=TABLES).message


SHOP = {
    "customer": pa.table({"id": [1, 2], "name": ["ann", "ANN"]}),
    "orders": pa.table({"customer": [1, 2, 1], "amount": [5, 6, 7], "name": ["x", "y", "z"]}),
}
OWN_ORDERS = "FROM orders WHERE orders.customer = customer.id"


@pytest.mark.parametrize(
    "sql",
    every(
        3,
        [
            f"SELECT id, (SELECT sum(amount)::INT {OWN_ORDERS}) FROM customer",
            f"SELECT id FROM customer WHERE 6 NOT IN (SELECT amount {OWN_ORDERS})",
            f"SELECT id, amount FROM customer, LATERAL (SELECT amount {OWN_ORDERS} ORDER BY 1 LIMIT 1)",
            "SELECT count(*) FROM customer, LATERAL (SELECT name COLLATE NOCASE AS n) GROUP BY n",
            "SELECT name COLLATE NOCASE FROM customer GROUP BY name",
            "SELECT n FROM (SELECT name COLLATE NOCASE AS n FROM customer) WHERE n IN (SELECT 'ann' FROM orders)",
            "SELECT count(*) FROM customer GROUP BY (SELECT name COLLATE NOCASE)",
            f"SELECT amount FROM orders o WHERE EXISTS (FROM customer WHERE id = o.customer AND id < (SELECT count(*) {OWN_ORDERS}))",
            """SELECT count(*) FROM (SELECT (SELECT max(c.name) COLLATE NOCASE FROM customer c WHERE id = o.customer) AS n FROM orders o)
                WHERE n = 'ANN'""",
            "WITH t AS (SELECT unnest(['a', 'A']) COLLATE NOCASE n) SELECT count(*) FROM customer JOIN t ON ascii(n) % 3 = id GROUP BY n",
        ],
    ),
)
@pytest.mark.slow
def test_names_and_collations_cross_a_subquerys_edge(sql):
    con = oracle()
    for name, rows in SHOP.items():
        con.from_arrow(rows).create(name)
    streams = {name: rows for name, rows in SHOP.items() if name in sql}
    for batch_rows in (1, 9):
        changes = ubik_duck.stream(sql, streams=streams, emit="changes", batch_rows=batch_rows).arrow()
        assert in_any_order(folded(rows_of(changes))) == in_any_order(query(con, sql))
