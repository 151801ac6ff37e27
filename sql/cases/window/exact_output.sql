-- What the command prints for a few rows.
-- suite: command

-- # a ROWS frame must not split rank's ties
-- input:
-- {"ts":"2026-05-04 00:00:01","id":1,"v":5}
-- {"ts":"2026-05-04 00:00:01","id":2,"v":5}
-- {"ts":"2026-05-04 00:00:01","id":3,"v":7}
-- {"ts":"2026-05-04 00:00:01","id":4,"v":7}
SELECT id, rank() OVER (PARTITION BY window_start ORDER BY v ROWS UNBOUNDED PRECEDING) AS r FROM TUMBLE(e, ts, INTERVAL 1 MINUTE) ORDER BY id
-- result:
-- {"id":1,"r":1}
-- {"id":2,"r":1}
-- {"id":3,"r":3}
-- {"id":4,"r":3}

-- # an expression over the window, under GROUP BY ALL
-- input:
-- {"ts":"2026-05-04 00:00:01"}
-- {"ts":"2026-05-04 00:00:02"}
-- {"ts":"2026-05-04 00:01:01"}
SELECT TUMBLE(ts, INTERVAL 1 MINUTE)::VARCHAR AS w, count(*) AS n FROM e GROUP BY ALL
-- result:
-- {"w":"2026-05-04 00:00:00","n":2}
-- {"w":"2026-05-04 00:01:00","n":1}

-- # a day whose midnight comes twice
-- input:
-- {"ts":"2024-11-03T00:30:00-04:00"}
SELECT window_start AS w FROM e GROUP BY TUMBLE(ts, INTERVAL 1 DAY, 'America/Havana')
-- result:
-- {"w":"2024-11-03 04:00:00+00"}

-- # days that start at five
-- input:
-- {"ts":"2026-05-04 04:00:00"}
-- {"ts":"2026-05-04 06:00:00"}
-- {"ts":"2026-05-05 04:00:00"}
SELECT window_start AS w, count(*) AS n FROM e GROUP BY TUMBLE(ts, INTERVAL 1 DAY, INTERVAL 5 HOUR)
-- result:
-- {"w":"2026-05-03 05:00:00","n":1}
-- {"w":"2026-05-04 05:00:00","n":2}

-- # 16 CTEs that each use the time twice
-- input:
-- {"ts":"2026-05-04 00:00:01"}
-- {"ts":"2026-05-04 00:00:02"}
WITH c0 AS (FROM e), c1 AS (SELECT greatest(ts, ts) AS ts FROM c0), c2 AS (SELECT greatest(ts, ts) AS ts
FROM c1), c3 AS (SELECT greatest(ts, ts) AS ts FROM c2), c4 AS (SELECT greatest(ts, ts) AS ts FROM c3), c5 AS (SELECT greatest(ts, ts) AS ts
FROM c4), c6 AS (SELECT greatest(ts, ts) AS ts FROM c5), c7 AS (SELECT greatest(ts, ts) AS ts FROM c6), c8 AS (SELECT greatest(ts, ts) AS ts
FROM c7), c9 AS (SELECT greatest(ts, ts) AS ts FROM c8), c10 AS (SELECT greatest(ts, ts) AS ts FROM c9), c11 AS (SELECT greatest(ts, ts) AS ts
FROM c10), c12 AS (SELECT greatest(ts, ts) AS ts FROM c11), c13 AS (SELECT greatest(ts, ts) AS ts
FROM c12), c14 AS (SELECT greatest(ts, ts) AS ts FROM c13), c15 AS (SELECT greatest(ts, ts) AS ts
FROM c14), c16 AS (SELECT greatest(ts, ts) AS ts FROM c15) SELECT count(*) AS n FROM c16 GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE)
-- result:
-- {"n":2}
