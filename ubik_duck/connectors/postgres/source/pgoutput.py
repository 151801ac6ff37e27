"""The messages of pgoutput, version 1, as the rows of an input that changes."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import pyarrow as pa

from ....duck.engine import integers, optional_strings
from ....formats.changes import CHANGE, DELETE, INSERT, STRICT_DELETE, TRUNCATE, UNCHANGED
from ....formats.payloads import LINE
from .catalog import Table
from .values import SEPARATOR, PostgresRows

BEGIN, COMMIT, RELATION = b"BCR"
ROW_CHANGES = frozenset(b"IUDT")
_INSERT, _DELETE, _TRUNCATE, _NEW, _TEXT, _NULL = b"IDTNtn"
_SAME = b"\0"  # a large value that an update has left as it was. No text has a NUL.
_integer = struct.Struct("!I").unpack_from
Row = list[bytes | None]


def relations_of(message: bytes) -> Sequence[int]:
    """Return the ids of the tables that a change or a description is about."""
    (first,) = _integer(message, 1)
    return struct.unpack_from(f"!{first}I", message, 6) if message[0] == _TRUNCATE else (first,)


def commit_end(message: bytes) -> int:
    return int.from_bytes(message[10:18])


def _columns(message: bytes) -> dict[str, tuple[int, tuple[int, int]]]:
    """Return the place and the type of each column in a table's description."""
    at, found = message.index(0, message.index(0, 5) + 1) + 4, {}
    for place in range(int.from_bytes(message[at - 2 : at])):
        end = message.index(0, at + 1)
        found[message[at + 1 : end].decode()] = place, struct.unpack_from("!Ii", message, end + 1)
        at = end + 9
    return found


def _values(message: bytes, at: int) -> tuple[Row, int]:
    """Return a tuple's values, and where it ends."""
    values: Row = []
    count, at = message[at] << 8 | message[at + 1], at + 2
    for _ in range(count):
        if (kind := message[at]) == _TEXT:
            start = at + 5
            at = start + _integer(message, at + 1)[0]
            values.append(message[start:at])
        else:
            values.append(None if kind == _NULL else _SAME)
            at += 1
    return values, at


class Changes:
    """One table's changes that are in no payload yet, with the columns that a stream reads."""

    def __init__(self, table: Table, names: Sequence[str]) -> None:
        self.table, self.names, self.count = table, list(names), 0
        self._places: list[int] = []
        self._rows: list[tuple[int, int, bytes | None, Row]] = []  # each with its line, CHANGE and UNCHANGED

    @property
    def types(self) -> dict[str, str]:
        return {column.name: column.type for column in self.table.columns}

    def describe(self, message: bytes) -> bool:
        """Take a description of the table for the changes that follow. Return whether it has the columns as expected."""
        found, expected = _columns(message), {column.name: column.written_as for column in self.table.columns}
        self._places = [found[name][0] for name in self.names if name in found and found[name][1] == expected[name]]
        return len(self._places) == len(self.names)

    def add(self, message: bytes) -> None:
        if (kind := message[0]) == _TRUNCATE:
            return self.truncate()
        first, end = self._read(message, 6)
        if kind in (_INSERT, _DELETE):
            self._rows.append((self.count, INSERT if kind == _INSERT else DELETE, None, first))
        elif message[5] == _NEW:  # the key is as it was
            self._update(first, first, keeps_key=True)
        else:
            self._update(first, self._read(message, end + 1)[0], keeps_key=False)
        self.count += 1

    def truncate(self) -> None:
        self._rows.append((self.count, TRUNCATE, None, [None] * len(self.names)))
        self.count += 1

    def _read(self, message: bytes, at: int) -> tuple[Row, int]:
        values, end = _values(message, at)
        return [values[place] for place in self._places], end

    def _update(self, old: Row, new: Row, *, keeps_key: bool) -> None:
        """Add an update. `old` has the key, or with no key the whole row. The state has any other value that stays."""
        unchanged = []
        if _SAME in new:
            known = self.table.key or self.names
            unchanged = [
                name for name, value in zip(self.names, new, strict=True) if value is _SAME and name not in known
            ]
            old = [None if value is _SAME else value for value in old]
            new = [before if value is _SAME else value for before, value in zip(old, new, strict=True)]
        if unchanged or not keeps_key:
            self._rows.append((self.count, STRICT_DELETE if unchanged else DELETE, None, old))
        self._rows.append((self.count, INSERT, SEPARATOR.join(unchanged).encode() or None, new))

    def take(self) -> PostgresRows:
        lines, changes, unchanged, rows = zip(*self._rows, strict=True) if self._rows else ((), (), (), ())
        columns = zip(*rows, strict=True) if rows else [()] * len(self.names)
        arrays = [integers(lines), integers(changes), *map(optional_strings, (unchanged, *columns))]
        span, self._rows, self.count = self.count, [], 0
        return PostgresRows(pa.Table.from_arrays(arrays, [LINE, CHANGE, UNCHANGED, *self.names]), span, self.types)
