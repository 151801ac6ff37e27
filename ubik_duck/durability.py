"""The plan-time verdicts: what cannot give the right result after a crash, or in time, is refused before the first row."""

from __future__ import annotations

from .duck import catalog
from .errors import UbikError, placed, unsupported, within
from .operators.window_aggregate import WindowAggregate
from .plan.output import Plan
from .syntax import calls, clock, tree
from .syntax.parse import expression
from .syntax.script import place_of
from .syntax.tree import Expr
from .udaf import registry

# DuckDB marks these as stable within a query, as it does many functions that are stable for good.
_CLOCKS = frozenset(
    {"now", "today", "current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
    | {"get_current_time", "get_current_timestamp", "transaction_timestamp", "current_localtime"}
    | {"current_localtimestamp", "txid_current", "getvariable", "current_setting", "getenv", "version"}
)
_CHANGES = "Use emit='changes', which retracts the rows that no longer hold."


def check_aggregates(query: Expr) -> None:
    """Refuse an aggregate that is not durable, wherever in the query it is."""
    for call in query.find_all(tree.Call):
        with within(place_of(call)):
            if chain := calls.chain_of(call):
                chain.require_durable()
            if call.args.get("export_state"):
                message = "EXPORT_STATE gives a state of DuckDB's own, which cannot be stored."
                raise unsupported(message, "Use the State suffix.")


def check_overlap(plan: Plan) -> None:
    """Refuse arrival order in windows that share rows."""
    for each in plan.operators(WindowAggregate):
        is_over_final_results = each.is_final and not each.rejects
        if each.window.kind != "HOP" or is_over_final_results:
            continue
        if name := next((call.name for call in each.groups.measures if call.aggregate.order_dependent), None):
            raise unsupported(
                placed(
                    each.place,
                    f"{name} is order-dependent, which HOP windows do not support. Use TUMBLE or a plain GROUP BY.",
                ),
                "Or give the call its own order, as in first(x ORDER BY ts).",
            )


def check_determinism(query: Expr, columns: set[str]) -> None:
    """Refuse what would differ on replay. `columns` are names that mean a column, not a keyword."""
    for node in query.walk():
        if not clock.is_in_condition(node) and (name := _differs(node, columns)):
            raise UbikError(
                "DETERMINISM_NOT_SUPPORTED",
                placed(place_of(node), f"{name} would give another result when rows are replayed after a crash."),
                "Use a value from the rows or a literal, or run without a checkpoint. "
                "A condition may have the clock itself, as in WHERE ts > now() - INTERVAL 1 DAY.",
            )


def _differs(node: Expr, columns: set[str]) -> str | None:
    """Return what to call the node in a refusal, if it would differ on replay."""
    if node.args.get("sample") or node.meta_get("has_sample"):
        return "A sample"
    keyword = tree.bare_name(node) if tree.is_reference(node) else ""
    if keyword in _CLOCKS - columns and keyword.startswith(("current_", "local")):
        return keyword
    name = tree.function_name(node)
    if not name or name == "error" or registry.find(name):
        return None
    function = catalog.lookup(name) or catalog.Function()
    if name in _CLOCKS or function.is_volatile or (name == "age" and len(node.expressions) == 1):
        return f"{name}()"
    inside = (
        part for _, body in function.macros for part in expression(body).walk() if tree.function_name(part) != name
    )
    return f"{name}()" if any(_differs(part, columns) for part in inside) else None


def check_following(plan: Plan) -> None:
    """Refuse what would never emit from a source that never ends, unless it retracts."""
    if (result := plan.result.properties).blocking:
        raise unsupported(f"{result.blocking} needs the whole result, and a followed source never ends.", _CHANGES)


def objection_to_updates(plan: Plan, *, retains: bool, into_table: bool) -> UbikError | None:
    """Return why a later row could not take the place of an earlier one under emit='updates', if it could not."""
    result = plan.result.properties
    other = _CHANGES if result.changes else "Use emit='final'."
    if not plan.aggregate:
        return unsupported(f"emit='updates' retracts nothing, so it cannot run {result.blocking}.", other)
    if retains:
        return unsupported("With a checkpoint, ubik_stream gives each window once, not its updates.", other)
    if compares := result.compares or result.blocking:
        message = f"emit='updates' retracts nothing, so it cannot run {compares}, which compares groups."
        return unsupported(message, other)
    if plan.window and plan.window.is_session:
        return unsupported("emit='updates' retracts nothing, and two sessions may later become one.", other)
    if plan.result.key_columns is None:
        message = "emit='updates' needs every group key in the result, so that a later row can replace an earlier."
        return unsupported(message, f"Select each key of GROUP BY, and window_start or window_end. {other}")
    if len(plan.aggregate.groups.sets) > 1 and into_table:
        return unsupported("emit='updates' cannot tell a table's subtotals from its NULL keys.", other)
    return None
