-- Faults that are known from other stream engines.
-- suite: restarts

-- # an open window survives a restart
-- options: {"watermark_delay": "0 seconds"}
-- input:
-- {"ts": "2026-01-01 00:00:01", "k": "a", "v": 1}
-- {"ts": "2026-01-01 00:00:02", "k": "a", "v": 1}
-- input:
-- {"ts": "2026-01-01 00:00:03", "k": "a", "v": 1}
-- {"ts": "2026-01-01 00:00:11", "k": "a", "v": 1}
SELECT window_start AS w, count(*) AS n FROM e GROUP BY TUMBLE(ts, INTERVAL 10 SECOND)
-- result:
-- {"w": "2026-01-01 00:00:00", "n": 3}
-- {"w": "2026-01-01 00:00:10", "n": 1}
-- stats: {"late": 0, "rejected": 0}

-- # the watermark survives a restart
-- options: {"watermark_delay": "0 seconds"}
-- input:
-- {"ts": "2026-01-01 00:00:01", "k": "a", "v": 1}
-- {"ts": "2026-01-01 00:00:21", "k": "a", "v": 1}
-- input:
-- {"ts": "2026-01-01 00:00:02", "k": "a", "v": 1}
SELECT window_start AS w, count(*) AS n FROM e GROUP BY HOP(ts, INTERVAL 5 SECOND, INTERVAL 10 SECOND)
-- result:
-- {"w": "2025-12-31 23:59:55", "n": 1}
-- {"w": "2026-01-01 00:00:00", "n": 1}
-- {"w": "2026-01-01 00:00:15", "n": 1}
-- {"w": "2026-01-01 00:00:20", "n": 1}
-- stats: {"late": 1, "rejected": 0}

-- # a key that never returns still closes
-- options: {"watermark_delay": "0 seconds"}
-- input:
-- {"ts": "2026-01-01 00:00:01", "k": "a", "v": 1}
-- input:
-- {"ts": "2026-01-01 00:00:15", "k": "b", "v": 1}
SELECT k, count(*) AS n FROM e GROUP BY k, TUMBLE(ts, INTERVAL 10 SECOND)
-- result:
-- {"k": "a", "n": 1}
-- {"k": "b", "n": 1}
-- stats: {"late": 0, "rejected": 0}

-- # lateness is per row, not per batch
-- options: {"watermark_delay": "0 seconds"}
-- input:
-- {"ts": "2026-01-01 00:00:01", "k": "a", "v": 1}
-- {"ts": "2026-01-01 00:00:10", "k": "a", "v": 1}
-- {"ts": "2026-01-01 00:00:09", "k": "a", "v": 1}
-- {"ts": "2026-01-01 00:00:11", "k": "a", "v": 1}
SELECT window_start AS w, count(*) AS n FROM e GROUP BY TUMBLE(ts, INTERVAL 10 SECOND)
-- result:
-- {"w": "2026-01-01 00:00:00", "n": 1}
-- {"w": "2026-01-01 00:00:10", "n": 2}
-- stats: {"late": 1, "rejected": 0}

-- # late for one hop, in time for the next
-- options: {"watermark_delay": "0 seconds"}
-- input:
-- {"ts": "2026-01-01 00:00:11", "k": "a", "v": 1}
-- {"ts": "2026-01-01 00:00:07", "k": "a", "v": 1}
SELECT window_start AS w, count(*) AS n FROM e GROUP BY HOP(ts, INTERVAL 5 SECOND, INTERVAL 10 SECOND)
-- result:
-- {"w": "2026-01-01 00:00:05", "n": 2}
-- {"w": "2026-01-01 00:00:10", "n": 1}
-- stats: {"late": 1, "rejected": 0}

-- # a size that is no multiple of the slide
-- options: {"watermark_delay": "0 seconds"}
-- input:
-- {"ts": "2026-01-01 00:00:09", "k": "a", "v": 1}
SELECT window_start AS w, count(*) AS n FROM e GROUP BY HOP(ts, INTERVAL 4 SECOND, INTERVAL 10 SECOND)
-- result:
-- {"w": "2026-01-01 00:00:00", "n": 1}
-- {"w": "2026-01-01 00:00:04", "n": 1}
-- {"w": "2026-01-01 00:00:08", "n": 1}
-- stats: {"late": 0, "rejected": 0}

-- # one row from the far future
-- options: {"watermark_delay": "0 seconds", "max_skew": "1 day"}
-- input:
-- {"ts": "2026-01-01 00:00:01", "k": "a", "v": 1}
-- {"ts": "2089-05-18 03:33:20", "k": "a", "v": 1}
-- {"ts": "2026-01-01 00:00:02", "k": "a", "v": 1}
-- {"ts": "2026-01-01 00:00:11", "k": "a", "v": 1}
SELECT window_start AS w, count(*) AS n FROM e GROUP BY TUMBLE(ts, INTERVAL 10 SECOND)
-- result:
-- {"w": "2026-01-01 00:00:00", "n": 2}
-- {"w": "2026-01-01 00:00:10", "n": 1}
-- stats: {"late": 0, "rejected": 1}

-- # a real gap is not skew
-- options: {"watermark_delay": "0 seconds", "max_skew": "1 day"}
-- input:
-- {"ts": "2026-01-01 00:00:01", "k": "a", "v": 1}
-- {"ts": "2026-01-04 11:20:00", "k": "a", "v": 1}
-- input:
-- {"ts": "2026-01-04 11:20:01", "k": "a", "v": 1}
SELECT window_start AS w, count(*) AS n FROM e GROUP BY TUMBLE(ts, INTERVAL 10 SECOND)
-- result:
-- {"w": "2026-01-01 00:00:00", "n": 1}
-- {"w": "2026-01-04 11:20:00", "n": 2}
-- stats: {"late": 0, "rejected": 0}

-- # a later row bridges two sessions
-- options: {"watermark_delay": "20 seconds"}
-- input:
-- {"ts": "2026-01-01 00:00:00", "k": "a", "v": 1}
-- input:
-- {"ts": "2026-01-01 00:00:08", "k": "a", "v": 1}
-- input:
-- {"ts": "2026-01-01 00:00:04", "k": "a", "v": 1}
SELECT window_start AS w, count(*) AS n FROM e GROUP BY SESSION(ts, INTERVAL 5 SECOND)
-- result:
-- {"w": "2026-01-01 00:00:00", "n": 3}
-- stats: {"late": 0, "rejected": 0}

-- # distinct values survive a restart
-- options: {"watermark_delay": "0 seconds"}
-- input:
-- {"ts": "2026-01-01 00:00:00", "k": "a", "v": 4}
-- {"ts": "2026-01-01 00:00:00", "k": "a", "v": 7}
-- input:
-- {"ts": "2026-01-01 00:00:00", "k": "a", "v": 4}
-- {"ts": "2026-01-01 00:00:00", "k": "a", "v": 6}
SELECT sum(DISTINCT v) AS s FROM e
-- result:
-- {"s": 17}
-- stats: {"late": 0, "rejected": 0}

-- # junk after an object is a bad row
-- options: {"watermark_delay": "0 seconds", "on_error": "skip"}
-- input:
-- {"v":5}
-- {"v":6}x
-- {"v":7}
SELECT count(*) AS n, sum(v) AS s FROM e
-- result:
-- {"n": 2, "s": 12}
-- stats: {"late": 0, "rejected": 1}

-- # offsets name the same instant
-- options: {"watermark_delay": "0 seconds"}
-- input:
-- {"ts":"2026-01-01T00:00:01Z"}
-- {"ts":"2026-01-01T02:00:02+02:00"}
SELECT epoch(window_start)::BIGINT AS w, count(*) AS n FROM e GROUP BY TUMBLE(ts, INTERVAL 10 SECOND)
-- result:
-- {"w": 1767225600, "n": 2}
-- stats: {"late": 0, "rejected": 0}

-- # a local day of 23 hours
-- options: {"watermark_delay": "0 seconds"}
-- input:
-- {"ts":"2013-03-11T03:30:00Z"}
-- {"ts":"2013-03-11T04:30:00Z"}
SELECT epoch(window_start)::BIGINT AS w, count(*) AS n FROM e GROUP BY TUMBLE(ts, INTERVAL 1 DAY, 'America/New_York')
-- result:
-- {"w": 1362891600, "n": 1}
-- {"w": 1362974400, "n": 1}
-- stats: {"late": 0, "rejected": 0}
