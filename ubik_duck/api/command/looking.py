"""A one-off query over checkpoints, such as FROM ubik_view('job.duckdb')."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import duckdb

from ...duck.engine import carry, open_connection
from ...duck.quoting import fold
from ...duck.results import Results
from ...errors import UbikError, translate
from ...syntax.words import Words

_FUNCTIONS = ("ubik_view", "ubik_state", "ubik_results", "ubik_rejects", "ubik_aggregates")


def reads_checkpoints(sql: str) -> bool:
    return any(is_call and fold(path[-1]) in _FUNCTIONS for path, is_call in Words.of(sql).names())


def answer(sql: str, settings: Mapping[str, Any]) -> Results:
    from .. import plugin, query

    if others := [name for name, each in settings.items() if each and name not in ("query", "query_file", "output")]:
        message = f"A query over a checkpoint runs once, and takes no {others[0]}."
        raise UbikError("USAGE", message, "Give it only --output.")
    with plugin.load(open_connection()) as con:
        rows = query.sql(con, sql)
        try:
            return Results(carry(con, rows.sql_query()), rows.columns, list(map(str, rows.types)))
        except duckdb.Error as error:
            raise translate(error, "RUNTIME_ERROR") from error
