"""The hidden columns that travel with rows."""

PREFIX = "__ubik_"

POSITION = "__ubik_position"  # arrival order
TIME = "__ubik_time"  # event time, in microseconds
WATERMARK = "__ubik_watermark"  # the row's own, or NULL if it cannot be late
WINDOW = "__ubik_number"  # the window that FROM TUMBLE(...) or its kin put the row in
ORDER = "__ubik_order"  # in place of POSITION after an aggregate (by window, then key), a join or a union (by side)
ROW = "__ubik_row"  # tells rows apart within one step
NUMBER = "__ubik_tried"  # tells apart the rows that a checked step tries
TRAIL = "__ubik_trail"  # which expressions fail on a row, and which filters drop it
UNTIL = "__ubik_until"  # in a join, the last event time on the other side that can match the row

CARRIED = (POSITION, TIME, WATERMARK)  # from the scan to the first aggregate

LEFT, RIGHT = 0, 1
SIDES = ("__ubik_left", "__ubik_right")  # what a join's SQL calls its inputs

NEVER_LATE = f"NULL::BIGINT AS {WATERMARK}"  # to select in place of WATERMARK
NOW = "to_timestamp(0 /* __ubik_now */)"  # stands for the time of the commit, until `at_time` fills that in
FUTURE = 2**62  # the watermark of a row that max_skew rejects


def at_time(sql: str, micros: int) -> str:
    return sql.replace(NOW, f"(make_timestamp({micros}) AT TIME ZONE 'UTC')")


def key_names(count: int) -> list[str]:
    """Return the names of the columns that have a row's upsert key."""
    return [f"__ubik_scope_{number}" for number in range(count)]
