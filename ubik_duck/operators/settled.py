"""How much of a watermark an operator has acted on. A rewind can take back the rest."""

from __future__ import annotations

from ..checkpoint.transaction import Transaction

_NEAR = 1_000_000  # a watermark that has moved so little is taken to be needed, which spares a query


def note(tx: Transaction, name: str, before: int, watermark: int, needed: str, *, near: int = _NEAR) -> None:
    """Record how much of a watermark a step has needed. `needed` is a query for the least that would do, or NULL."""
    cursor = tx.cursor(name)
    settled = cursor.setdefault("settled", before)
    if watermark > settled:
        time = watermark if watermark - settled <= near else tx.value(needed)
        cursor["settled"] = settled if time is None else max(settled, min(time, watermark))


def recall(tx: Transaction, name: str, watermark: int) -> int:
    """Return the settled part of a watermark. Without a note, that is all of it."""
    return tx.cursor(name).get("settled", watermark)
