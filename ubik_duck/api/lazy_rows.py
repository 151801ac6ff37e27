"""Results as an Arrow stream that DuckDB can scan again and again."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Generator, Iterator, Sequence

import pyarrow as pa

from ..duck import datatypes, nesting
from ..duck.engine import fetch, scratch, strings
from ..duck.quoting import commas, ident, unique
from ..duck.results import Results
from ..errors import UbikError
from .arrow_stream import passing_on_interrupt, without_traceback
from .calling.tables import Condition

Deliveries = Generator[Results | None, None, None]
# An error travels as a row, since Arrow would bury its message in a Python traceback.
IS_REAL = "if(failure IS NULL, is_real, error(failure))"
_FAILING_SECONDS = 0.1  # for one thread of DuckDB's to reach that row, while another asks for the next


class LazyRows:
    """An Arrow stream that starts only when it is pulled.

    `read` gives None while it has nothing. If the stream `waits`, each None becomes a heartbeat: a row that is not real.
    """

    def __init__(
        self,
        empty: Results,
        read: Callable[[], Deliveries],
        *,
        waits: bool = False,
        conditions: Sequence[Condition] = (),
    ) -> None:
        self.conditions = conditions
        self.names, self.types, self.waits = empty.names, empty.types, waits
        self._read = read
        self._carried = [nesting.with_text_for(datatypes.parse(kind), ["interval"]) for kind in self.types]
        nulls = commas(f"{datatypes.null(kind)} AS c{i}" for i, kind in enumerate(self._carried))
        self._heartbeat = fetch(scratch(), f"SELECT {nulls}, false AS is_real, NULL::VARCHAR AS failure")

    @staticmethod
    def of(heading: Results, read: Callable[[], Results]) -> LazyRows:
        return LazyRows(heading, lambda: (read() for _ in range(1)))

    @property
    def select_list(self) -> str:
        """What gives the results' own names and types to the stream's columns."""
        columns = enumerate(zip(unique(self.names), self.types, strict=True))
        return commas(f"c{i}::{kind} AS {ident(name)}" for i, (name, kind) in columns)

    def __arrow_c_schema__(self) -> object:
        return self._heartbeat.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        batches = passing_on_interrupt(without_traceback(self._batches()), *self._heartbeat.to_batches())
        return pa.RecordBatchReader.from_batches(self._heartbeat.schema, batches).__arrow_c_stream__()

    def _batches(self) -> Iterator[pa.RecordBatch]:
        try:
            yield from self._results()
        except UbikError as error:
            failure, last = strings([error.as_text().encode()]), self._heartbeat.num_columns - 1
            field = self._heartbeat.field(last)
            yield from self._heartbeat.set_column(last, field, failure.cast(field.type)).to_batches()
            time.sleep(_FAILING_SECONDS)
            raise  # a filter has dropped that row

    def _results(self) -> Iterator[pa.RecordBatch]:
        with contextlib.closing(self._read()) as deliveries:
            for results in deliveries:
                if results:
                    yield from self._table(results).to_batches()
                elif self.waits:
                    yield from self._heartbeat.to_batches()  # DuckDB looks for an interrupt only between rows

    def _table(self, results: Results) -> pa.Table:
        if tuple(results.types) != tuple(self.types):
            message = "The result's types changed after the statement was bound."
            raise UbikError("SOURCE_CHANGED", message, "Run it again.")
        columns = zip(results.columns(), self._carried, strict=True)
        return results.query(commas((f"{sql}::{kind}" for (sql, _), kind in columns), ["true", "NULL::VARCHAR"]))
