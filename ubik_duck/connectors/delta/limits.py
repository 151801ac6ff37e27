"""Finds the results that a Delta table cannot take."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ...duck import datatypes
from ...duck.engine import numbers
from ...duck.quoting import fold, unique
from ...errors import UbikError
from ..parquet.limits import Limit, enforce, long_numbers
from ..sink import Delivery, Revision
from .columns import TIMES, stored_type


def require_storable(delivery: Delivery, table: pa.Schema, partitions: Sequence[int]) -> None:
    """Raise `Refused` for the rows that a table with this schema cannot hold. A delete of one only finds no row."""
    limits = [
        *long_numbers(delivery.results),
        *_partition_values(delivery, partitions),
        *_not_null(delivery, table, partitions),
    ]
    is_dropped = np.arange(delivery.first, delivery.end) < (delivery.replaces_from or 0)
    if delivery.deletes is not None:
        is_dropped |= numbers(delivery.deletes) == 1
    enforce(limits, delivery.results, exempt=np.flatnonzero(is_dropped))


def _partition_values(delivery: Delivery, partitions: Sequence[int]) -> Iterator[Limit]:
    names, columns = unique(delivery.results.names), delivery.results.columns()
    keys = (delivery.keys or ()) if delivery.revision is Revision.BY_KEY else ()
    for i in partitions:
        name, (sql, kind) = names[i], columns[i]
        if stored_type(kind).id in TIMES:
            cause = f"its {name} is infinite or outside the years 1 to 9999, which a partition cannot be"
            is_beyond = f"NOT isfinite({sql}) OR year({sql}) NOT BETWEEN 1 AND 9999"
            yield Limit(is_beyond, cause, f"Partition by {name}::VARCHAR.")
        elif stored_type(kind).id == "varchar" and i in keys:
            cause = f"its key {name} is empty, and Delta Lake takes an empty partition value for NULL"
            yield Limit(f"{sql}::VARCHAR = ''", cause, f"Group by nullif({name}, '').")


def _not_null(delivery: Delivery, table: pa.Schema, partitions: Sequence[int]) -> Iterator[Limit]:
    places = {fold(name): i for i, name in enumerate(unique(delivery.results.names))}
    columns, hint = delivery.results.columns(), "Give it a value with coalesce, or take NOT NULL off the table."
    for field in table:
        if (i := places.get(fold(field.name))) is not None:
            sql, kind = columns[i][0], stored_type(columns[i][1])
            stored = f"nullif({sql}::VARCHAR, '')" if i in partitions else f"{sql}::{kind}"
            for path, is_null in _nulls(stored, kind, field):
                yield Limit(is_null, f"its {path} is NULL, and the table has that as NOT NULL", hint)
        elif not field.nullable:
            raise UbikError("SINK_ERROR", f"The result lacks {field.name}, which the table has as NOT NULL.", hint)


def _nulls(sql: str, kind: datatypes.Type, field: pa.Field, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yield the path of each NOT NULL field within this one, and SQL for whether a value has a NULL there."""
    if not field.nullable:
        yield field.name, f"{sql} IS NULL"
    members, item = datatypes.fields(kind), f"item{depth}"
    if kind.id == "struct" and pa.types.is_struct(field.type):
        children = {child.name: child for child in field.type}
        for number, (name, member) in enumerate(members, 1):
            if name in children:
                for path, is_null in _nulls(f"struct_extract_at({sql}, {number})", member, children[name], depth):
                    yield f"{field.name}.{path}", f"{sql} IS NOT NULL AND {is_null}"
        return
    if kind.id == "list" and pa.types.is_list(field.type):
        parts = [(sql, field.type.value_field)]
    elif kind.id == "map" and pa.types.is_map(field.type):
        parts = [(f"map_keys({sql})", field.type.key_field.with_nullable(True))]  # DuckDB has no NULL keys
        parts += [(f"map_values({sql})", field.type.item_field)]
    else:
        return
    for (items, child), (_, member) in zip(parts, members, strict=True):
        for path, is_null in _nulls(item, member, child, depth + 1):
            yield f"{field.name}.{path}", f"list_contains(list_transform({items}, lambda {item}: {is_null}), true)"
