"""Reads and runs the plain-text SQL cases that sql/cases/README.md describes."""

import json
import re
from dataclasses import dataclass

import pyarrow as pa

import ubik_duck
from support import append, assert_close, in_any_order, rows_of


@dataclass
class Case:
    name: str
    sql: str
    oracle: str
    options: dict
    error: str | None


def read_cases(path):
    for block in re.split(r"^-- # ", path.read_text(), flags=re.MULTILINE)[1:]:
        name, body = block.split("\n", 1)
        options, error = re.search(r"^-- options: (.*)", body, re.M), re.search(r"^-- error: (.*)", body, re.M)
        sql, _, oracle = body.partition("-- same as:\n")
        yield Case(
            f"{path.stem}: {name}", sql, oracle or sql, json.loads(options[1]) if options else {}, error and error[1]
        )


def stream_with_restart(sql, lines, folder, cut, **options):
    """The results of a run that stops after `cut` lines, and of the run that resumes it."""
    source = append(folder / "events.ndjson", lines[:cut])
    options["checkpoint"] = folder / "job.duckdb"
    first = ubik_duck.stream(sql, source, flush=False, **options).arrow()
    append(source, lines[cut:])
    return pa.concat_tables([first, ubik_duck.stream(sql, source, **options).arrow()])


def assert_same_result(got, con, oracle_sql):
    expected = con.sql(oracle_sql).to_arrow_table()
    assert got.schema == expected.schema
    outer = re.sub(r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)", "", oracle_sql)
    arrange = list if "ORDER BY" in outer else in_any_order
    assert_close(arrange(rows_of(got)), arrange(rows_of(expected)), oracle_sql)
