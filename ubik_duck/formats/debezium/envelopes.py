"""A source's records as envelopes, which are alike whatever format they came in."""

from __future__ import annotations

from typing import NamedTuple

import pyarrow as pa

from ...duck.engine import fetch, registered, scratch
from ...duck.quoting import literal
from ...errors import UbikError
from ..changes import KEY
from ..payloads import LINE, TEXT, Payload, Records, readable
from . import columns
from .columns import Columns

# What a record is, besides one of Debezium's ops.
TOMBSTONE, NOTICE, BROKEN = "tombstone", "notice", "broken"

_GIVEN = "__ubik_records"
_PARTS = ("op", "before", "after")
# One parse finds them all: 1 to 3 are the parts, 4 to 6 those within a payload, 7 the schema and 8 the payload.
_PATHS = literal([f"{within}/{name}" for within in ("", "/payload") for name in _PARTS] + ["/schema", "/payload"])
# A heartbeat, a change of schema, or the bounds of a transaction.
_IS_NOTICE = """(json_keys(body) = ['ts_ms'] OR list_has_all(json_keys(body), ['source', 'ddl'])
    OR list_has_all(json_keys(body), ['status', 'id', 'event_count']))"""
_OF_JSON = f"""
    SELECT {LINE}, {KEY}, nullif(found[op_at + 1], 'null') AS before, nullif(found[op_at + 2], 'null') AS after,
        coalesce(found[op_at] ->> '$', CASE
            WHEN found IS NULL THEN '{BROKEN}' WHEN json_type(body) = 'NULL' THEN '{TOMBSTONE}'
            WHEN {_IS_NOTICE} THEN '{NOTICE}' END) AS op,
        CASE WHEN op IN ('c', 'r', 'u', 'd') THEN nullif(found[7]::VARCHAR, 'null') END AS schema
    FROM (
        SELECT *, CASE WHEN found[1] IS NULL AND found[8] IS NOT NULL THEN 4 ELSE 1 END AS op_at,
            CASE op_at WHEN 1 THEN {TEXT} ELSE found[8]::VARCHAR END AS body
        FROM (SELECT *, TRY(json_extract({TEXT}, {_PATHS})) AS found FROM {_GIVEN} WHERE regexp_matches({TEXT}, '\\S')))
    """


class Envelopes(NamedTuple):
    """Records that have one schema, or none."""

    table: pa.Table  # LINE, the message's KEY, op, and before and after as JSON
    columns: Columns | None


def read(payload: Payload) -> tuple[list[Envelopes], Records]:
    """Return a payload's envelopes, and its records, which tell of those that could not be read."""
    if payload.kind == "csv":
        raise UbikError("USAGE", "changelog='debezium' reads JSON, Avro or Protobuf, not CSV.", "Check format.")
    if payload.kind == "json":
        records = readable(payload.records([KEY]))
        return _by_schema(_selected(_OF_JSON, records.table, KEY)), records
    records = payload.records([KEY, *_PARTS])
    return [_of_typed(table) for table in (records.table, *records.others) if len(table)], records


def _selected(query: str, table: pa.Table, *needed: str) -> pa.Table:
    """Return a query's result over the records, in which the needed columns that they lack are NULL."""
    for name in needed:
        if name not in table.column_names:
            table = table.append_column(name, pa.nulls(len(table), pa.string()))
    with registered(scratch(), _GIVEN, table) as con:
        return fetch(con, query)


def _by_schema(table: pa.Table) -> list[Envelopes]:
    """Split envelopes by their schemas. Those that have none go with the first."""
    from pyarrow import compute

    schemas = table["schema"].unique().drop_null()
    if len(schemas) < 2:
        return [Envelopes(table, columns.of_connect(schemas[0].as_py()) if len(schemas) else None)]
    own = table["schema"].fill_null(schemas[0])
    return [Envelopes(table.filter(compute.equal(own, each)), columns.of_connect(each.as_py())) for each in schemas]


def _of_typed(table: pa.Table) -> Envelopes:
    rows = [each.type for each in table.schema if each.name in ("before", "after") and pa.types.is_struct(each.type)]
    query = f"SELECT {LINE}, {KEY}, op::VARCHAR AS op, to_json(before) AS before, to_json(after) AS after FROM {_GIVEN}"
    return Envelopes(
        _selected(query, table, KEY, *_PARTS),
        {name: own for row in rows for name, own in columns.of_arrow(row).items()},
    )
