"""The hidden columns that travel with rows."""

PREFIX = "__ubik_"

POSITION = "__ubik_position"  # arrival order
TIME = "__ubik_time"  # event time, in microseconds
WATERMARK = "__ubik_watermark"  # the row's own, or NULL if it cannot be late
WINDOW = "__ubik_number"  # the window that FROM TUMBLE(...) or its kin put the row in
ORDER = "__ubik_order"  # in place of POSITION after an aggregate: sorts results by window, then by key

FUTURE = 2**62  # the watermark of a row that max_skew rejects


def scope_names(count: int) -> list[str]:
    """Of the columns that say which scope a row of a changing result is in."""
    return [f"__ubik_scope_{number}" for number in range(count)]
