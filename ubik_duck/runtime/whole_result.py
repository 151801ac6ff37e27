"""A result that goes to a DuckDB table, put together as of one commit: the table, the results that wait, the open ones."""

from __future__ import annotations

from ..checkpoint.outbox import Outbox, writer_id
from ..checkpoint.provisional import Provisional
from ..checkpoint.store import Store
from ..checkpoint.transaction import Transaction
from ..connectors.duckdb.columns import column_types
from ..connectors.duckdb.ledger import Ledger
from ..connectors.sink import Delivery
from ..duck.engine import Connection, carry, value
from ..duck.quoting import commas, ident, same_keys, unique
from ..duck.results import Results
from ..duck.typed_table import as_table
from ..errors import UbikError
from ..plan.output import Output


def with_open_results(
    store: Store, output: Output, current: Results, sink: tuple[Connection, str, str] | None
) -> Results:
    """Return the final results and the `current` ones. `sink` has a connection, a database and a table's name."""
    outbox, tx = Outbox(store), Transaction(store)
    columns = [f"c{number}" for number in range(len(output.names))]
    held, count = _held(store, output, sink)
    if count > outbox.progress.produced or (count < outbox.progress.delivered == outbox.progress.produced):
        raise UbikError("STATE_LOCKED", "The sink's table is of another commit than the checkpoint.", "Read it again.")

    def borrowed(rows: Results) -> str:
        typed = (f"{sql} AS {name}" for (sql, _), name in zip(rows.columns(), columns, strict=True))
        return f"(SELECT {commas(typed)} FROM {tx.borrow(rows.table)})"

    start = max(count, outbox.progress.replaces_from or 0)
    changes = [
        f"SELECT *, -1 AS seq, 1 AS weight FROM {borrowed(held)} WHERE {start == count != outbox.progress.replaces_from}"
    ]
    changes += [f"SELECT {commas(columns)}, seq, if(is_delete, -1, 1) FROM {outbox.table} WHERE seq >= {start}"]
    if provisional := Provisional(outbox, tx).stored:
        changes += [f"SELECT {commas(columns)}, -1, if(is_delete, 1, -1) FROM {provisional}"]
    netted = f"SELECT {commas(columns)}, max(seq) AS seq, sum(weight)::BIGINT AS copies FROM ({' UNION ALL '.join(changes)}) GROUP BY ALL"
    final, now = f"(SELECT *, unnest(range(copies)) FROM ({netted})) f", borrowed(current)
    if store.job.result.emit == "updates" and (key := [columns[place] for place in output.key_columns or ()]):
        final += (
            f" ANTI JOIN {now} n ON {same_keys('f', 'n', key)} QUALIFY seq = max(seq) OVER (PARTITION BY {commas(key)})"
        )
    with store.writing():
        rows = carry(store.con, f"SELECT {commas(columns)} FROM {final} UNION ALL FROM {now}")
        tx.settle()
    return Results(rows, output.names, output.types)


def _held(store: Store, output: Output, sink: tuple[Connection, str, str] | None) -> tuple[Results, int]:
    """Return the rows of the sink's table, and the number of the first result that it lacks."""
    none, first = Results.none(output.names, output.types), store.job.result.sink_from
    if not (sink and column_types(con := sink[0], table := f"{sink[1]}.main.{ident(sink[2])}")):
        return none, first
    writer = Delivery(writer_id(store.progress.id, output.name), first, none).counted_from(first).job
    entry = Ledger(con, f"{sink[1]}.ubik.deliveries", sink[2].lower()).read(writer)
    rows = as_table(con.sql(f"SELECT {commas(map(ident, unique(output.names)))} FROM {table}"))
    staged = f"{sink[1]}.ubik.{ident(f'staged_{sink[2].lower()}')}"
    waiting = value(con, f"SELECT count(*) FROM {staged}") if column_types(con, staged) else 0
    assert rows
    return Results(rows.table, output.names, output.types), first + (entry.results - waiting if entry else 0)
