"""The plan-time verdict on what can be checkpointed."""

from __future__ import annotations

from . import syntax
from .duck import catalog
from .errors import UbikError, unsupported
from .syntax import Node
from .udaf import calls, registry
from .udaf.factory import Chain
from .udaf.interface import Aggregate

# DuckDB marks these as stable within a query, as it does many functions that are stable for good.
_CLOCKS = frozenset(
    {"now", "today", "current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
    | {"get_current_time", "get_current_timestamp", "transaction_timestamp", "current_localtime"}
    | {"current_localtimestamp", "txid_current", "getvariable", "current_setting", "getenv", "version"}
)


def require_durable(chain: Chain) -> None:
    if chain.base.refusal:
        durable = ", ".join(entry.name for entry in registry.definitions() if not entry.refusal)
        named = chain.name if not chain.suffixes else f"{chain.base.name} (in {chain.name})"
        raise UbikError(
            "DURABILITY_NOT_SUPPORTED",
            f"{named} cannot be checkpointed: {chain.base.refusal}. The durable aggregates are: {durable}.",
            "Use a durable aggregate, or run a one-off query with ubik_duck.sql().",
        )


def check_aggregates(query: Node) -> None:
    """Refuses an aggregate that is not durable, wherever in the query it is."""
    for node in syntax.walk(query):
        if chain := calls.chain_of(node):
            require_durable(chain)


def check_overlap(name: str, aggregate: Aggregate, window: str) -> None:
    """For windows that share rows."""
    if aggregate.order_dependent:
        raise unsupported(
            f"{name} is order-dependent, which {window} windows do not support. Use TUMBLE or a plain GROUP BY.",
            "Or give the call its own order, as in first(x ORDER BY ts).",
        )


def check_determinism(query: Node, columns: set[str]) -> None:
    """Refuses what would differ on replay. `columns` are names that mean a column, not a keyword."""
    for node in syntax.walk(query):
        if name := _differs(node, columns):
            raise UbikError(
                "DETERMINISM_NOT_SUPPORTED",
                f"{name} would give another result when rows are replayed after a crash.",
                "Use a value from the rows or a literal, or run without a checkpoint.",
            )


def _differs(node: Node, columns: set[str]) -> str | None:
    if (keyword := syntax.bare_name(node)) in _CLOCKS - columns and keyword.startswith(("current_", "local")):
        return keyword
    name = syntax.function_name(node)
    if not name or name == "error" or registry.find(name):
        return None
    function = catalog.lookup(name) or catalog.Function()
    if name in _CLOCKS or function.is_volatile or (name == "age" and len(syntax.arguments(node)) == 1):
        return f"{name}()"
    for _, body in function.macros:
        inside = (part for part in syntax.walk(syntax.expression(body)) if syntax.function_name(part) != name)
        if any(_differs(part, columns) for part in inside):
            return f"{name}()"
    return None
