-- OVER beside joins, windows and subqueries.
-- suite: events

-- # lag beside every column, with ties going to the first arrival
SELECT *, lag(v) OVER (ORDER BY ts) AS before FROM events
-- same as:
SELECT *, lag(v) OVER (ORDER BY ts, id) AS before FROM events

-- # a row before its watermark is late
-- options: {"watermark_delay": "1 second"}
SELECT id, sum(v) OVER (PARTITION BY k ORDER BY ts) AS total FROM events
-- same as:
SELECT id, sum(v) OVER (PARTITION BY k ORDER BY ts) AS total FROM timed WHERE (ts >= greatest - INTERVAL 1 SECOND) IS NOT FALSE

-- # a join, a field and a subquery beside an OVER
SELECT id, label, geo.city, (SELECT count(*) FROM names n WHERE n.k < e.k) AS below,
  max(v * geo.zip) OVER (PARTITION BY label ORDER BY ts, id ROWS 2 PRECEDING) AS best
FROM events e JOIN names USING (k)

-- # a suffix in a frame of months, by a date
-- options: {"watermark_delay": "30 days"}
SELECT id, sumIf(v, u > 3) OVER (ORDER BY day::DATE RANGE INTERVAL 1 MONTH PRECEDING) AS total FROM events
-- same as:
SELECT id, sum(v) FILTER (u > 3) OVER (ORDER BY day::DATE RANGE INTERVAL 1 MONTH PRECEDING) AS total FROM events

-- # the earliest row of each key feeds a window in FROM
WITH firsts AS (SELECT ts AS seen, u FROM events QUALIFY row_number() OVER (PARTITION BY u, k ORDER BY ts) = 1)
SELECT window_start AS w, count(*) AS n FROM TUMBLE(firsts, seen, INTERVAL 1 MINUTE) GROUP BY window_start
-- same as:
SELECT bucket(seen, 60) AS w, count(*) AS n FROM (SELECT min(ts) AS seen FROM events GROUP BY u, k) GROUP BY w ORDER BY w

-- # a window whose count has doubled
SELECT window_start AS w, k, count(*) AS n FROM events GROUP BY k, TUMBLE(ts, INTERVAL 20 SECOND)
QUALIFY n >= 2 * lag(n) OVER (PARTITION BY k ORDER BY window_start)
-- same as:
SELECT bucket(ts, 20) AS w, k, count(*) AS n FROM events GROUP BY k, w
QUALIFY n >= 2 * lag(n) OVER (PARTITION BY k ORDER BY w) ORDER BY w, k

-- # updates cannot compare windows
-- options: {"emit": "updates"}
SELECT window_start, lag(count(*)) OVER (ORDER BY window_start) FROM events GROUP BY TUMBLE(ts, INTERVAL 20 SECOND)
-- error: NOT_SUPPORTED compares groups

-- # SESSION over groups that change
SELECT count(*) FROM (SELECT k, max(ts) AS seen FROM events GROUP BY k) GROUP BY SESSION(seen, INTERVAL 1 MINUTE)
-- error: NOT_SUPPORTED window_start
