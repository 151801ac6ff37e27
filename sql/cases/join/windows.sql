-- Joins of streams before, after and by windows.
-- suite: final

-- # a window over a join, with aggregates that go by order
SELECT TUMBLE(b.ts, INTERVAL 20 SECOND) AS w, a.k, count(*), list(b.id{order})
FROM a JOIN b ON a.k = b.k AND b.ts BETWEEN a.ts AND a.till GROUP BY ALL

-- # a window over a FULL join
SELECT TUMBLE(coalesce(a.ts, b.ts), INTERVAL 15 SECOND) AS w, count(a.id), count(b.id)
FROM a FULL JOIN b ON a.k = b.k AND b.ts BETWEEN a.ts AND a.ts + INTERVAL 7 SECOND GROUP BY ALL

-- # a window join of rows
SELECT x.id, y.id, window_start FROM TUMBLE(a, ts, INTERVAL 10 SECOND) x
FULL JOIN TUMBLE(b, ts, INTERVAL 10 SECOND) y USING (window_start, k)

-- # a window join of rows, grouped by its window
SELECT y.window_end, x.k, count(*), sum(y.v) FROM TUMBLE(a, ts, INTERVAL 10 SECOND) x
JOIN TUMBLE(b, ts, INTERVAL 10 SECOND) y ON x.k = y.k AND x.window_end = y.window_end GROUP BY ALL

-- # a window join of aggregates, ranked in each window
WITH x AS (SELECT TUMBLE(ts, INTERVAL 10 SECOND) AS w, k, count(*) AS n FROM a GROUP BY ALL),
     y AS (SELECT TUMBLE(ts, INTERVAL 10 SECOND) AS w, k, sum(v) AS s FROM b GROUP BY ALL)
FROM x LEFT JOIN y USING (w, k) QUALIFY rank() OVER (PARTITION BY w ORDER BY n DESC) = 1

-- # each window with the one before
WITH x AS (SELECT window_start, window_end, k, count(*) AS n FROM TUMBLE(a, ts, INTERVAL 10 SECOND) GROUP BY ALL)
SELECT now.window_start, now.k, now.n - was.n, sum(was.n) OVER (PARTITION BY now.k ORDER BY now.window_start)
FROM x now LEFT JOIN x was ON now.k = was.k AND now.window_start = was.window_end

-- # rows with their window's greatest value
SELECT id FROM a JOIN (SELECT window_start, window_end, max(v) AS most FROM TUMBLE(a, ts, INTERVAL 10 SECOND) GROUP BY ALL)
ON v = most AND ts >= window_start AND ts < window_end

-- # rows after the ends of sessions
SELECT b.id, e FROM b LEFT JOIN (SELECT window_end AS e FROM a WHERE id < 9 GROUP BY SESSION(ts, INTERVAL 1 SECOND))
ON b.id < 0 AND b.ts BETWEEN e AND e + INTERVAL 1 HOUR
-- same as:
SELECT id, NULL::TIMESTAMP AS e FROM b
