"""The names that generated SQL shares with the code that runs it."""

PREFIX = "__ubik_"

SOURCE = "__ubik_source"  # a batch: the source's columns, then the three below
POSITION = "__ubik_position"  # arrival order
TIME = "__ubik_time"  # event time, as the clock sees it
WATERMARK = "__ubik_watermark"  # the row's own, or NULL
FUTURE = 2**62  # the watermark of a row that max_skew rejects
NUMBER = "__ubik_number"  # the window that a table function put the row in

ROWS = "__ubik_input"  # a batch as the aggregates see it
FRESH = "__ubik_fresh"  # the rows of a batch that deduplication keeps
SEEN = "__ubik_seen"  # the keys that deduplication has met

GROUPS = "__ubik_groups"  # finished groups
ORDER = "__ubik_order"  # sorts results by window, then by key
