"""How the `csv` option says that times and numbers are written."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import duckdb
import pyarrow as pa

from ..duck.engine import registered, run, scratch, strings
from ..duck.quoting import literal
from ..errors import UbikError, describe

_CELLS = "__ubik_cells"


@dataclass(frozen=True)
class Notation:
    dateformat: str = ""
    timestampformat: str = ""
    decimal_separator: str = ""

    @staticmethod
    def of(settings: Mapping[str, Any]) -> Notation:
        formats = {name: settings[name] for name in ("dateformat", "timestampformat") if name in settings}
        for name, written in formats.items():
            try:
                run(scratch(), f"SELECT try_strptime('', {literal(written)})")
            except duckdb.Error as error:
                message = f"csv: {name} is not a format that strptime takes. {describe(error)}"
                raise UbikError("USAGE", message, "Write it as in '%d/%m/%Y %H:%M:%S'.") from None
        return Notation(**formats, decimal_separator=settings.get("decimal_separator", ""))

    @property
    def formats(self) -> list[str]:
        return [written for written in (self.dateformat, self.timestampformat) if written]

    def type_of(self, written: str) -> str:
        """The type of the times in one of the formats."""
        if "%z" in written.lower():
            return "TIMESTAMP WITH TIME ZONE"
        return "TIMESTAMP" if written == self.timestampformat else "DATE"

    def count(self, cells: list[str]) -> Counter[str]:
        """How many cells each format reads, with '' for those that none does."""
        cases = " ".join(
            f"WHEN isfinite(try_strptime(cell, {each})) THEN {each}" for each in map(literal, self.formats)
        )
        table = pa.Table.from_arrays([strings([cell.encode() for cell in cells])], ["cell"])
        with registered(scratch(), _CELLS, table) as con:
            return Counter(dict(run(con, f"SELECT CASE {cases} ELSE '' END, count(*) FROM {_CELLS} GROUP BY 1")))
