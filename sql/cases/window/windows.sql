-- TUMBLE, HOP, CUMULATE and SESSION.
-- suite: events

-- # TUMBLE comes by window, then by key
SELECT k, TUMBLE(ts, INTERVAL 30 SECOND) AS w, window_end, count(*) AS n, list(id) AS ids FROM events GROUP BY k, w
-- same as:
SELECT k, bucket(ts, 30) AS w, w + INTERVAL 30 SECOND AS window_end, count(*) AS n, list(id) AS ids FROM events GROUP BY k, w ORDER BY w, k

-- # late rows are left out, and rows that WHERE removes move the watermark
-- options: {"watermark_delay": "2 seconds"}
SELECT window_start AS w, list(id) AS ids FROM events WHERE u > 2 GROUP BY TUMBLE(ts, INTERVAL 7 SECOND)
-- same as:
SELECT bucket(ts, 7) AS w, list(id ORDER BY id) AS ids FROM timed
WHERE u > 2 AND (w + INTERVAL 7 SECOND > greatest - INTERVAL 2 SECOND) IS NOT FALSE GROUP BY w ORDER BY w

-- # a late row still counts in its other HOP windows
-- options: {"watermark_delay": "0 seconds"}
SELECT window_start AS w, count(*) AS n, median(v) AS m, list(id ORDER BY id) AS ids
FROM events GROUP BY HOP(ts, INTERVAL 10 SECOND, INTERVAL 25 SECOND)
-- same as:
SELECT bucket(ts, 10) - to_seconds(10 * i) AS w, count(*) AS n, median(v) AS m, list(id ORDER BY id) AS ids FROM timed, range(3) r(i)
WHERE ts < w + INTERVAL 25 SECOND AND (w + INTERVAL 25 SECOND > greatest) IS NOT FALSE GROUP BY w ORDER BY w

-- # HOP with gaps
SELECT window_start AS w, count(*) AS n FROM events GROUP BY HOP(ts, INTERVAL 20 SECOND, INTERVAL 8 SECOND)
-- same as:
SELECT bucket(ts, 20) AS w, count(*) AS n FROM events WHERE ts < w + INTERVAL 8 SECOND GROUP BY w ORDER BY w

-- # CUMULATE
-- options: {"watermark_delay": "0 seconds"}
SELECT window_start AS s, window_end AS e, sum(v) AS total, last(id) AS z FROM events GROUP BY CUMULATE(ts, INTERVAL 20 SECOND, INTERVAL 1 MINUTE)
-- same as:
SELECT bucket(ts, 60) AS s, bucket(ts, 60) + to_seconds(20 * i) AS e, sum(v) AS total, max(id) AS z FROM timed, range(1, 4) r(i)
WHERE ts < e AND (e > greatest) IS NOT FALSE GROUP BY s, e ORDER BY e

-- # SESSION
-- options: {"watermark_delay": "5 seconds"}
SELECT k, window_start AS s, window_end AS e, list(id) AS ids, count(DISTINCT u) AS users FROM events GROUP BY k, SESSION(ts, INTERVAL 12 SECOND)
-- same as:
WITH marked AS (
  SELECT *, (ts - lag(ts) OVER (PARTITION BY k ORDER BY ts, id) > INTERVAL 12 SECOND)::INT AS fresh
  FROM timed WHERE (ts >= greatest - INTERVAL 5 SECOND) IS NOT FALSE),
numbered AS (SELECT *, sum(coalesce(fresh, 0)) OVER (PARTITION BY k ORDER BY ts, id) AS n FROM marked)
SELECT k, min(ts) AS s, max(ts) + INTERVAL 12 SECOND AS e, list(id ORDER BY id) AS ids, count(DISTINCT u) AS users
FROM numbered GROUP BY k, n ORDER BY e, s, k

-- # days in a zone, across a change of the clocks
SELECT window_start AS s, window_end - window_start AS length, count(*) AS n FROM events GROUP BY TUMBLE(day, INTERVAL 1 DAY, 'Europe/Paris')
-- same as:
SELECT time_bucket(INTERVAL 1 DAY, day::TIMESTAMPTZ, 'Europe/Paris') AS s,
       timezone('Europe/Paris', timezone('Europe/Paris', s) + INTERVAL 1 DAY) - s AS length, count(*) AS n
FROM events GROUP BY s ORDER BY s

-- # months in a zone
SELECT TUMBLE(day, INTERVAL 1 MONTH, 'Pacific/Auckland') AS s, count(*) AS n FROM events GROUP BY ALL
-- same as:
SELECT time_bucket(INTERVAL 1 MONTH, day::TIMESTAMPTZ, 'Pacific/Auckland') AS s, count(*) AS n FROM events GROUP BY s ORDER BY s

-- # hours in a zone
SELECT TUMBLE(day, INTERVAL 7 HOUR, 'Asia/Kolkata') AS s, count(*) AS n FROM events GROUP BY ALL
-- same as:
SELECT time_bucket(INTERVAL 7 HOUR, day::TIMESTAMPTZ, 'Asia/Kolkata') AS s, count(*) AS n FROM events GROUP BY s ORDER BY s

-- # weeks before 1970
SELECT TUMBLE(day - INTERVAL 60 YEAR, INTERVAL 1 WEEK) AS s, count(*) AS n FROM events GROUP BY 1
-- same as:
SELECT time_bucket(INTERVAL 1 WEEK, day - INTERVAL 60 YEAR) AS s, count(*) AS n FROM events GROUP BY s ORDER BY s

-- # dates
SELECT TUMBLE(day::DATE, INTERVAL 3 DAY) AS s, count(*) AS n FROM events GROUP BY 1
-- same as:
SELECT time_bucket(INTERVAL 3 DAY, day::DATE) AS s, count(*) AS n FROM events GROUP BY s ORDER BY s

-- # a time through a CTE and a join keeps its watermark
-- options: {"watermark_delay": "0 seconds"}
WITH named AS (SELECT epoch_ms(ts) AS ms, label FROM events JOIN names USING (k) WHERE u > 1)
SELECT window_start AS w, label, count(*) AS n FROM named GROUP BY label, TUMBLE(epoch_ms(ms), INTERVAL 5 SECOND)
-- same as:
SELECT bucket(ts, 5) AS w, label, count(*) AS n FROM timed JOIN names USING (k)
WHERE u > 1 AND (w + INTERVAL 5 SECOND > greatest) IS NOT FALSE GROUP BY ALL ORDER BY w, label

-- # a time that UNNEST gives
SELECT window_start AS w, count(*) AS n FROM (SELECT unnest([ts, ts + INTERVAL 9 SECOND]) AS t FROM events) GROUP BY TUMBLE(t, INTERVAL 1 MINUTE)
-- same as:
SELECT bucket(t, 60) AS w, count(*) AS n FROM (SELECT unnest([ts, ts + INTERVAL 9 SECOND]) AS t FROM events) GROUP BY w ORDER BY w

-- # the table form
SELECT window_start, window_end, k, sum(v) AS s FROM TUMBLE(events, ts, INTERVAL 1 MINUTE) GROUP BY window_start, window_end, k
-- same as:
SELECT bucket(ts, 60) AS window_start, window_start + INTERVAL 1 MINUTE AS window_end, k, sum(v) AS s FROM events GROUP BY ALL ORDER BY 1, 3

-- # the table form in a CTE, with a bound in an aggregate
-- options: {"watermark_delay": "0 seconds"}
WITH hopped AS (SELECT window_start AS w, ts, k FROM HOP(events, ts, INTERVAL 10 SECOND, INTERVAL 20 SECOND) WHERE u > 1)
SELECT w, max(ts - w) AS latest FROM hopped GROUP BY w
-- same as:
SELECT bucket(ts, 10) - to_seconds(10 * i) AS w, max(ts - (bucket(ts, 10) - to_seconds(10 * i))) AS latest FROM timed, range(2) r(i)
WHERE u > 1 AND (w + INTERVAL 20 SECOND > greatest) IS NOT FALSE GROUP BY w ORDER BY w

-- # the table form only labels rows
SELECT id, window_end FROM TUMBLE(events, ts, INTERVAL 1 MINUTE)
-- same as:
SELECT id, bucket(ts, 60) + INTERVAL 1 MINUTE AS window_end FROM events ORDER BY id

-- # the table form of SESSION
SELECT window_start, count(*) AS n FROM SESSION(events, ts, INTERVAL 1 HOUR) GROUP BY ALL
-- same as:
SELECT min(ts) AS window_start, count(*) AS n FROM events

-- # ROLLUP within a window
SELECT window_start AS w, k, grouping(k) AS g, count(*) AS n FROM events GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE), ROLLUP (k)
-- same as:
SELECT bucket(ts, 60) AS w, k, grouping(k) AS g, count(*) AS n FROM events GROUP BY w, ROLLUP (k) ORDER BY w, k, g DESC

-- # top two in each window
SELECT window_start AS w, u, count(*) AS n FROM events GROUP BY u, TUMBLE(ts, INTERVAL 1 MINUTE)
QUALIFY row_number() OVER (PARTITION BY window_start ORDER BY n DESC) <= 2
-- same as:
SELECT bucket(ts, 60) AS w, u, count(*) AS n FROM events GROUP BY u, w QUALIFY row_number() OVER (PARTITION BY w ORDER BY n DESC, u) <= 2 ORDER BY w, u

-- # a share of the window, then a second GROUP BY on it
WITH shares AS (SELECT window_end AS e, u, count(*) / sum(count(*)) OVER (PARTITION BY window_end) AS share FROM events GROUP BY u, TUMBLE(ts, INTERVAL 1 MINUTE))
SELECT e, max(share) AS top, countIf(u > 3) AS high, sumMap(share, u % 2) AS by_parity FROM shares GROUP BY e
-- same as:
WITH shares AS (SELECT bucket(ts, 60) + INTERVAL 1 MINUTE AS e, u, count(*) / sum(count(*)) OVER (PARTITION BY e) AS share FROM events GROUP BY u, e),
halves AS (SELECT e, u % 2 AS p, max(share) AS top, count(*) FILTER (u > 3) AS high, sum(share) AS s FROM shares GROUP BY ALL)
SELECT e, max(top) AS top, sum(high)::BIGINT AS high, map(list(p ORDER BY p), list(s ORDER BY p)) AS by_parity FROM halves GROUP BY e ORDER BY e

-- # a coarser window over a finer one that does not divide it
SELECT window_start AS w, max(n) AS peak, sum(n) AS n
FROM (SELECT window_start, count(*) AS n FROM events GROUP BY TUMBLE(ts, INTERVAL 7 SECOND))
GROUP BY TUMBLE(window_start, INTERVAL 1 MINUTE)
-- same as:
SELECT bucket(s, 60) AS w, max(n) AS peak, sum(n) AS n FROM (SELECT bucket(ts, 7) AS s, count(*) AS n FROM events GROUP BY s) GROUP BY w ORDER BY w

-- # three levels, through states
WITH a AS (SELECT window_start AS s, avgState(v) AS st FROM events GROUP BY TUMBLE(ts, INTERVAL 5 SECOND)),
b AS (SELECT TUMBLE(s, INTERVAL 20 SECOND) AS t, avgMergeState(st) AS st FROM a GROUP BY t)
SELECT window_start AS w, avgMerge(st) AS mean FROM TUMBLE(b, t, INTERVAL 1 MINUTE) GROUP BY window_start
-- same as:
SELECT bucket(ts, 60) AS w, avg(v) AS mean FROM events GROUP BY w ORDER BY w

-- # HOP over results
SELECT window_start AS w, sum(n) AS n FROM (SELECT window_start AS s, count(*) AS n FROM events GROUP BY TUMBLE(ts, INTERVAL 10 SECOND))
GROUP BY HOP(s, INTERVAL 1 MINUTE, INTERVAL 2 MINUTE)
-- same as:
SELECT bucket(ts, 60) - to_minutes(i) AS w, sum(1) AS n FROM events, range(2) r(i) GROUP BY w ORDER BY w

-- # the greatest row of each window
SELECT window_start AS w, id, v FROM TUMBLE(events, ts, INTERVAL 1 MINUTE) QUALIFY rank() OVER (PARTITION BY window_start ORDER BY v DESC) = 1
-- same as:
SELECT bucket(ts, 60) AS w, id, v FROM events QUALIFY rank() OVER (PARTITION BY w ORDER BY v DESC) = 1 ORDER BY w, id

-- # keep the first within a window
SELECT id, u FROM events QUALIFY row_number() OVER (PARTITION BY u, TUMBLE(ts, INTERVAL 1 MINUTE)) = 1
-- same as:
SELECT id, u FROM events QUALIFY row_number() OVER (PARTITION BY u, bucket(ts, 60) ORDER BY id) = 1 ORDER BY bucket(ts, 60), id

-- # keep the first, then a window; a late row shadows nothing
-- options: {"watermark_delay": "0 seconds"}
SELECT window_start AS w, list(id) AS ids FROM (SELECT DISTINCT ON (u, k) * FROM events) GROUP BY TUMBLE(ts, INTERVAL 5 SECOND)
-- same as:
SELECT bucket(ts, 5) AS w, list(id ORDER BY id) AS ids FROM (
  FROM timed WHERE (bucket(ts, 5) + INTERVAL 5 SECOND > greatest) IS NOT FALSE QUALIFY row_number() OVER (PARTITION BY u, k ORDER BY id) = 1)
GROUP BY w ORDER BY w

-- # DISTINCT within a window
SELECT DISTINCT TUMBLE(ts, INTERVAL 1 MINUTE) AS w, k FROM events
-- same as:
SELECT DISTINCT bucket(ts, 60) AS w, k FROM events ORDER BY w, k

-- # ORDER BY within windows, and LIMIT
SELECT window_start AS w, u, count(*) AS n FROM events GROUP BY u, TUMBLE(ts, INTERVAL 1 MINUTE) ORDER BY w, n DESC LIMIT 11
-- same as:
SELECT bucket(ts, 60) AS w, u, count(*) AS n FROM events GROUP BY u, w ORDER BY w, n DESC, u LIMIT 11

-- # across windows, at the end
SELECT window_start AS w, count(*) - lag(count(*)) OVER (ORDER BY window_start) AS rise FROM events GROUP BY TUMBLE(ts, INTERVAL 30 SECOND) ORDER BY rise DESC, w
-- same as:
SELECT bucket(ts, 30) AS w, count(*) - lag(count(*)) OVER (ORDER BY w) AS rise FROM events GROUP BY w ORDER BY rise DESC, w

-- # a bound inside an aggregate, and a length spelled in two ways
SELECT TUMBLE(ts, INTERVAL '60 seconds') AS w, max(ts - window_start) AS latest FROM events GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE)
-- same as:
SELECT bucket(ts, 60) AS w, max(ts - bucket(ts, 60)) AS latest FROM events GROUP BY w ORDER BY w
