from typing import Any

Description = tuple[
    int, bytes, int, int, bool, tuple["Description", ...]
]  # kind, key, precision, scale, is_closed, members
Span = tuple[int, int]  # an address and a size
Filled = tuple[int, Span, Span, Span, list["Filled"]]  # rows, validity, values or offsets, text, members
CsvDialect = tuple[int, int, int, bytes, bytes]  # delimiter, quote, escape, places, nulls: see csv.h

def scan(table: Description, data: Any, bounds: Any, dialect: CsvDialect = ..., /) -> tuple[object, Filled, bytes]:
    """Read the records between 64-bit `bounds`, as CSV if there is a dialect and else as JSON.

    Return the owner of the memory, the table, and for each record whether it was certain and so is in the table.
    """

def find(data: Any, byte: int, /) -> bytearray:
    """Return the offsets at which a byte occurs, in 64 bits each."""

def join(values: list[bytes | None], /) -> tuple[bytes, bytes]:
    """Return the values end to end, and their sizes in 64 bits each."""

def coupons(values: Any, /) -> list[bytes]:
    """Return the HyperLogLog coupons of 64-bit integers, in runs that each have up to 1,536 distinct ones."""
