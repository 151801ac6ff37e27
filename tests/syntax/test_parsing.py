"""Queries that are very deep or are mistyped."""

import pytest
from support import every, refusal
from support.suites.small import assert_as_duckdb, result_of


def nested(levels, outer, innermost):
    for _ in range(levels):
        innermost = outer.format(innermost)
    return innermost


DEEP = {
    "a deep sum keeps its name": f"SELECT sum({' + '.join(['v'] * 490)}) FROM e",
    "a long OR": f"SELECT id FROM e WHERE {' OR '.join(f'v = {i}' for i in range(1, 600))}",
    "nested subqueries": nested(100, "SELECT v FROM ({})", "SELECT v FROM e"),
    "nested subqueries in an expression": f"SELECT ({nested(30, 'SELECT v FROM ({})', 'SELECT 1 v')}) AS x FROM e",
}


@pytest.mark.parametrize("name", every(4, reversed(DEEP)))
def test_a_deep_query_gives_what_duckdb_gives(name):
    assert_as_duckdb(result_of(DEEP[name]), DEEP[name])


@pytest.mark.parametrize("terms", [510, 2000])
def test_too_deep_a_query_is_refused(terms):
    refusal("LIMIT_EXCEEDED", result_of, f"SELECT {' + '.join(['v'] * terms)} FROM e")


def test_a_hint_is_given_only_when_near():
    assert 'Did you mean "sum"' in str(refusal("BIND_ERROR", result_of, "SELECT summ(v) FROM e"))
    assert "Did you mean" not in str(refusal("BIND_ERROR", result_of, "SELECT tupK(k) FROM e"))


def test_an_empty_descriptor_is_refused():
    refusal("BIND_ERROR", result_of, "SELECT count(*) FROM TUMBLE(e, descriptor(), INTERVAL 1 HOUR)")
