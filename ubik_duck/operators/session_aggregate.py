"""GROUP BY with SESSION."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.transaction import Transaction
from ..duck.quoting import commas, same_keys
from .base import Delta, Partials, Relation
from .columns import TIME, WATERMARK
from .window_aggregate import WindowAggregate


@dataclass(frozen=True, kw_only=True)
class SessionAggregate(WindowAggregate):
    """Its panes are one gap long, so a key's rows in a pane share a session. Finishing joins panes into sessions.

    `released` is a time: sessions that end before it have been emitted.
    """

    def is_timely_sql(self) -> str:
        return f"coalesce({TIME} >= coalesce({WATERMARK}, {TIME}), false)"

    def _deadline_sql(self) -> str:
        return f"{TIME} + 1"

    def _first_open(self, watermark: int) -> int:
        return watermark

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        if (until := self._closes_before(tx, inputs[0].watermark)) is None:
            tx.later(lambda: self._store(tx, partials))
            return Delta()
        tables, tx.cursor(self.name)["released"] = self._state(tx, partials), until
        closed, count = tx.materialize(
            f"{self.name}_closed", f"FROM ({self._sessions_sql(tables[0])}) WHERE __to < {until}"
        )
        tx.later(
            lambda: self._store(tx, partials, f"EXISTS (FROM {closed} s WHERE {self._same_pane})" if count else None)
        )
        return Delta(Relation().then(self.name, self.finish_sql(self._in_sessions(tables, closed))) if count else None)

    def closing_time(self, tx: Transaction, wanted: int | None) -> int | None:
        last_row = tx.value(f"SELECT max(__c1) FROM {tx.table(self.tables()[0].name)}")
        return None if last_row is None else last_row + self.window.size + 1

    def _sessions_sql(self, panes: str) -> str:
        """The session, from __from to __to, that each pane is part of."""
        keys, gap = self.groups.user_keys, self.window.size
        in_order = f"WINDOW w AS ({f'PARTITION BY {commas(keys)} ' if keys else ''}ORDER BY __w0)"
        return f"""SELECT {commas(keys, ["__w0"])},
                max(begins) OVER (w ROWS UNBOUNDED PRECEDING) AS __from,
                min(ends) OVER (w ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING) AS __to
            FROM (
                SELECT *,
                    CASE WHEN lo - lag(hi) OVER w <= {gap} THEN NULL ELSE lo END AS begins,
                    CASE WHEN lead(lo) OVER w - hi <= {gap} THEN NULL ELSE hi + {gap} END AS ends
                FROM (SELECT {commas(keys, ["__w0"])}, min(__c0) AS lo, max(__c1) AS hi FROM {panes} GROUP BY ALL)
                {in_order})
            {in_order}"""

    @property
    def _same_pane(self) -> str:
        return same_keys("t", "s", [*self.groups.user_keys, "__w0"])

    def _in_sessions(self, tables: Sequence[str], sessions: str) -> list[str]:
        bounds = "t.* REPLACE (s.__from AS __w0, s.__to AS __w1)"
        return [f"(SELECT {bounds} FROM {table} t JOIN {sessions} s ON {self._same_pane})" for table in tables]

    def _each_window(self, tables: Sequence[str], since: int | None = None, until: int | None = None) -> list[str]:
        return self._in_sessions(tables, f"({self._sessions_sql(tables[0])})")

    def finish_sql(self, tables: Sequence[str], changed_after: int | None = None) -> str:
        return self.groups.finish_sql(tables, self._bounds("g.__w0", "g.__w1"), ["g.__w1", "g.__w0"])
