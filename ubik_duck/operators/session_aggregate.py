"""GROUP BY with SESSION."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.transaction import Transaction
from ..duck.quoting import all_of, commas, same_keys
from .base import Delta, Partials, Relation, latest
from .window_aggregate import WindowAggregate


@dataclass(frozen=True, kw_only=True)
class SessionAggregate(WindowAggregate):
    """A GROUP BY with sessions. Its panes are one gap long, so a key's rows in one share a session, and finishing joins them.

    `released` is a time: sessions that end before it have been emitted.
    """

    def _first_open(self, watermark: int) -> int:
        return watermark

    def _watermark_for(self, first_open: int) -> int:
        return first_open

    def _input_watermark(self, wanted: int | None) -> int | None:
        return wanted

    def _merge_and_emit(self, tx: Transaction, given: Delta, partials: Partials) -> Delta:
        if (until := self._closes_before(tx, given.watermark)) is None:
            tx.later(lambda: self._store(tx, partials))
            return Delta()
        tables = self._state(tx, partials)
        labelled, _ = tx.materialize(f"{self.name}_labelled", self._with_ends(tables[0]))
        self._release(tx, until, needed=f"SELECT max(__w1) + 1 FROM {labelled} WHERE __w1 < {until}")
        next_start = tx.value(f"SELECT least(min(__c0), {until}) FROM {labelled} WHERE __w1 >= {until}")
        if not tx.value(f"SELECT EXISTS (FROM {labelled} WHERE __w1 < {until})"):
            tx.later(lambda: self._store(tx, partials))
            return Delta(watermark=next_start)
        is_open = f"EXISTS (FROM {labelled} s WHERE s.__w1 >= {until} AND {self._same_pane})"
        tx.later(lambda: self._store(tx, partials, expired=f"NOT {is_open}"))
        closed = self._in_sessions(f"(FROM {labelled} WHERE __w1 < {until})", tables[1:])
        return Delta(Relation().then(self.name, self.finish_sql(closed)), next_start)

    def closing_time(self, tx: Transaction, wanted: int | None) -> int | None:
        last_end = tx.value(f"SELECT max(__c1) + {self.window.size + 1} FROM {tx.table(self.tables()[0].name)}")
        return latest(last_end, wanted) if self.is_final else None

    def _with_ends(self, rows: str) -> str:
        """Return the first table's rows, each with the end of its session as __w1.

        Going back through a key's times, a session ends after each that lies more than a gap before the one just seen.
        A row stands for its greatest time, and a marker for its least. `OVER ()` keeps the order of the one sort.
        """
        keys, gap = self.groups.user_keys, self.window.size
        markers = f"SELECT {commas(keys, ['__c0 AS __c1'])} FROM {rows} WHERE __c0 < __c1"
        backwards = f"FROM (FROM {rows} UNION ALL BY NAME {markers}) ORDER BY {commas(keys, ['__c1 DESC'])}"
        same_key = (f"lag({key}) OVER () IS NOT DISTINCT FROM {key}" for key in keys)
        goes_on = all_of([*same_key, f"lag(__c1) OVER () - __c1 <= {gap}"])
        return f"""FROM (
                SELECT * REPLACE (last_value(__w1 IGNORE NULLS) OVER (ROWS UNBOUNDED PRECEDING) AS __w1)
                FROM (SELECT * REPLACE (CASE WHEN {goes_on} THEN NULL ELSE __c1 + {gap} END AS __w1) FROM ({backwards})))
            WHERE __c0 IS NOT NULL"""

    @property
    def _same_pane(self) -> str:
        return same_keys("t", "s", [*self.groups.user_keys, "__w0"])

    def _in_sessions(self, labelled: str, others: Sequence[str]) -> list[str]:
        """Return the rows of each table, with their session's end in place of their pane."""
        panes = f"(SELECT DISTINCT {commas(self.groups.user_keys, ['__w0', '__w1'])} FROM {labelled})"
        return [
            f"(SELECT * REPLACE (__w1 AS __w0) FROM {labelled})",
            *(
                f"(SELECT t.* REPLACE (s.__w1 AS __w0, s.__w1 AS __w1) FROM {table} t JOIN {panes} s ON {self._same_pane})"
                for table in others
            ),
        ]

    def _each_window(self, tables: Sequence[str], since: int | None = None, until: int | None = None) -> list[str]:
        return self._in_sessions(f"({self._with_ends(tables[0])})", tables[1:])

    def finish_sql(self, tables: Sequence[str], changed_after: int | None = None) -> str:
        return self.groups.finish_sql(tables, self._bounds("g.__c0", "g.__w1"), ["g.__w1", "g.__c0"])
