"""Which `to_key` a result can have, so that each message replaces only the row that it should."""

from __future__ import annotations

from ..duck.quoting import commas, places_of
from ..errors import UbikError
from ..plan.output import Amendment
from .emission import Emission


def check(emission: Emission) -> None:
    """Refuse a column that the result lacks, and a key under which a compacted topic would not equal the result."""
    result = emission.plan.result
    if unknown := [name for name in emission.named_key if not places_of([name], result.names)]:
        message = f"to_key names {unknown[0]}, which is not a column of the result."
        raise UbikError("USAGE", message, f"Select it, or choose among {commas(result.names)}.")
    own, chosen = result.key_columns or (), emission.to_key
    is_rerun = bool(emission.options.checkpoint) and emission.changes
    overwrites = (emission.updates or is_rerun) and not result.retracts  # a row is replaced, and no delete says which
    has_deletes = result.retracts or result.mode.amendment is Amendment.RETRACT
    if not (overwrites or has_deletes) or (emission.has_op and not own):
        return
    if not own:
        message = "Later rows replace earlier ones, and the result has no key, so to_key would leave stale rows."
        hint = "Leave to_key out, or use emit='changes', which sends each insert and delete with its _op."
        raise UbikError("USAGE", message, hint)
    hint = f"Give to_key='{commas(result.names[place] for place in own)}', or leave it out."
    if lacking := [result.names[place] for place in own if place not in chosen]:
        message = f"to_key lacks {lacking[0]} of the result's own key, so a change to one row would replace another."
        if not (emission.changes or emission.revises or emission.options.early):
            hint += " With follow or flush=False (--no-flush) only final results are sent, and any to_key will do."
        raise UbikError("USAGE", message, hint)
    if overwrites and (extra := [result.names[place] for place in chosen if place not in own]):
        message = f"to_key has {extra[0]}, which can change, and emit='{emission.emit}' would not delete the old key."
        raise UbikError("USAGE", message, f"{hint} Or use emit='changes'.")
