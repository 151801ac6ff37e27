-- Windows that are refused at plan time.
-- suite: events

-- # an order-dependent aggregate over HOP
SELECT listIf(v, v > 0) FROM events GROUP BY HOP(ts, INTERVAL 1 SECOND, INTERVAL 2 SECOND)
-- error: NOT_SUPPORTED listIf is order-dependent

-- # two windows
SELECT count(*) FROM events GROUP BY TUMBLE(ts, INTERVAL 1 SECOND), TUMBLE(day, INTERVAL 1 DAY)
-- error: NOT_SUPPORTED only one window

-- # a window that is not grouped by
SELECT TUMBLE(ts, INTERVAL 1 SECOND) FROM events
-- error: BIND_ERROR GROUP BY

-- # a window over a number
SELECT count(*) FROM events GROUP BY TUMBLE(v, INTERVAL 1 SECOND)
-- error: BIND_ERROR needs a timestamp

-- # a window of no length
SELECT count(*) FROM events GROUP BY TUMBLE(ts, INTERVAL 0 SECOND)
-- error: BIND_ERROR positive

-- # an unknown zone
SELECT count(*) FROM events GROUP BY TUMBLE(ts, INTERVAL 1 DAY, 'Mars/Olympus')
-- error: BIND_ERROR time zone

-- # too many windows for a row
SELECT count(*) FROM events GROUP BY HOP(ts, INTERVAL 1 MILLISECOND, INTERVAL 1 DAY)
-- error: LIMIT_EXCEEDED 100,000

-- # a grouping set without the window
SELECT count(*) FROM events GROUP BY ROLLUP (TUMBLE(ts, INTERVAL 1 DAY), k)
-- error: NOT_SUPPORTED every grouping set
