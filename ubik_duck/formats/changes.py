"""How the rows of an input that changes say what they do to its table."""

from __future__ import annotations

from typing import NamedTuple

from ..duck.results import OP

# Hidden columns, which a payload gives beside the table's own.
CHANGE = "__ubik_change"  # one of the codes below; NULL is an INSERT
KEY = "__ubik_key"  # the row's key, if that is no column of its own, such as a message's
UNCHANGED = "__ubik_unchanged"  # the columns whose values an INSERT keeps from the row that its line deletes
HIDDEN = {CHANGE: "BIGINT", KEY: "VARCHAR", UNCHANGED: "VARCHAR[]"}

CHANGELOGS = ("upsert", "debezium", "op", "none")  # the values of that option

INSERT = 0  # with a key, it takes the place of the row that had that
DELETE = 1  # with a key, it needs only that, and there may be no such row. On one line it comes before an INSERT.
STRICT_DELETE = 2  # the same, but the row must be there, as it must for any delete without a key
TRUNCATE = 3  # deletes every row so far


class ChangeFormat(NamedTuple):
    """How a stream's records describe a table. With no key, the table may have several copies of a row."""

    kind: str  # one of CHANGELOGS, or the scheme of a source that has changes of its own
    key: tuple[str, ...] = ()  # the table's columns, or else KEY

    @property
    def hidden(self) -> dict[str, str]:
        """The columns that its records have and the table lacks, with their types."""
        if self.kind in ("op", "none"):
            return {OP: "VARCHAR"} if self.kind == "op" else {}
        names = (CHANGE, *[KEY] * (KEY in self.key), *[UNCHANGED] * (self.kind in ("postgresql", "debezium")))
        return {name: HIDDEN[name] for name in names}

    @property
    def columns(self) -> set[str]:
        """The names that are read whatever the query takes, in lower case."""
        return {name.lower() for name in (*self.key, *self.hidden)}


APPENDS = ChangeFormat("none")
