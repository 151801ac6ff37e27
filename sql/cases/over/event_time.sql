-- An OVER that is ordered by event time gives each row once. Each case runs without and with a state_ttl.
-- suite: over
-- seeds: 1
-- options: {}
-- options: {"state_ttl": "9s"}

-- # a window after keeping first arrivals
-- options: {"state_ttl": "9s"}
-- seeds: 0 1
SELECT {minute} AS w, k, list(id{arrival}) FROM (FROM e QUALIFY row_number() OVER (PARTITION BY k{part}{arrival}) = 1) GROUP BY ALL

-- # running aggregates and ranks of peers
-- seeds: 0 1
SELECT id, sum(v) OVER w, count(*) OVER w, avg(x) OVER w, min(v) OVER w, rank() OVER w, dense_rank() OVER w, count_if(v > 0) OVER w FROM e
WINDOW w AS (PARTITION BY k{part} ORDER BY ts)

-- # lag and lead
-- seeds: 0 1
SELECT id, lag(v) OVER w, lead(v, 2, -9) OVER w, lag(id, 3, g) OVER w, row_number() OVER w, lag(v, -1) OVER w FROM e
WINDOW w AS (PARTITION BY k{part} ORDER BY ts{tie})

-- # a frame of seven seconds
-- seeds: 0 1
SELECT id, count(*) OVER w, sum(x) OVER w, median(v) OVER w, count(DISTINCT g) OVER w FROM e
WINDOW w AS (PARTITION BY k{part} ORDER BY ts RANGE INTERVAL 7 SECOND PRECEDING)

-- # the first row of each key
-- seeds: 0 1
SELECT id, k FROM (FROM e QUALIFY row_number() OVER (PARTITION BY k{part} ORDER BY ts{tie}) = 1)

-- # a window after lead
-- seeds: 0 1
SELECT {minute} AS w, g, count(*), sum(d) FROM (SELECT id, ts , g, lead(v) OVER (PARTITION BY k{part} ORDER BY ts{tie}) AS d FROM e) GROUP BY ALL

-- # first and last values
SELECT id, first_value(v) OVER w, last_value(v IGNORE NULLS) OVER w, first(v IGNORE NULLS) OVER w, last(v) OVER w FROM e
WINDOW w AS (PARTITION BY k{part} ORDER BY ts{tie} ROWS UNBOUNDED PRECEDING)

-- # FILTER and other running aggregates
SELECT id, sum(v) FILTER (g = 1) OVER w, max(x) OVER w, bool_or(v > 3) OVER w, bit_xor(v) OVER w, product(x) OVER w, any_value(v) OVER w
FROM e WINDOW w AS (PARTITION BY k{part} ORDER BY ts{tie} ROWS UNBOUNDED PRECEDING)

-- # running aggregates that keep their values
SELECT id, list(v) OVER w, stddev(x) OVER w, nth_value(id, 3) OVER w, lag(v IGNORE NULLS) OVER w FROM e
WINDOW w AS (PARTITION BY k{part} ORDER BY ts{tie} ROWS UNBOUNDED PRECEDING)

-- # holistic and decimal aggregates of peers
SELECT id, median(v) OVER w, count(DISTINCT v) OVER w, avg(v::DECIMAL(9, 2)) OVER w, sum(v::DECIMAL(9, 2)) OVER w FROM e
WINDOW w AS (PARTITION BY k{part} ORDER BY ts)

-- # rows before and after
SELECT id, sum(v) OVER w, list(id) OVER w, last_value(v) OVER w FROM e
WINDOW w AS (PARTITION BY k{part} ORDER BY ts{tie} ROWS BETWEEN 2 PRECEDING AND 1 FOLLOWING)

-- # rows that end before the current one
SELECT id, sum(v) OVER w, string_agg(k, '-') OVER w FROM e
WINDOW w AS (PARTITION BY k{part} ORDER BY ts{tie} ROWS BETWEEN 3 PRECEDING AND 2 PRECEDING)

-- # all rows before the current one
SELECT id, sum(v) OVER w FROM e WINDOW w AS (PARTITION BY k{part} ORDER BY ts{tie} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)

-- # a range before and after
SELECT id, sum(v) OVER w, max(id) OVER w FROM e
WINDOW w AS (PARTITION BY k{part} ORDER BY ts RANGE BETWEEN INTERVAL 4 SECOND PRECEDING AND INTERVAL 12 SECOND FOLLOWING)

-- # all rows up to a later time
SELECT id, sum(v) OVER w FROM e WINDOW w AS (PARTITION BY k{part} ORDER BY ts RANGE BETWEEN UNBOUNDED PRECEDING AND INTERVAL 3 SECOND FOLLOWING)

-- # EXCLUDE GROUP
SELECT id,
count(*) OVER w FROM e WINDOW w AS (PARTITION BY k{part} ORDER BY ts RANGE BETWEEN INTERVAL 20 SECOND PRECEDING AND CURRENT ROW EXCLUDE GROUP)

-- # only the peers
SELECT id, count(*) OVER w FROM e WINDOW w AS (PARTITION BY k{part} ORDER BY ts RANGE CURRENT ROW)

-- # a second sort key
SELECT id, rank() OVER w, sum(g) OVER w FROM e WINDOW w AS (PARTITION BY k{part} ORDER BY ts, v DESC)

-- # the first two rows of each key
SELECT id FROM (SELECT *, row_number() OVER (PARTITION BY k{part} ORDER BY ts{tie}) AS n FROM e) WHERE n <= 2

-- # an OVER after lag
SELECT id, sum(d) OVER (PARTITION BY k{part} ORDER BY ts)
FROM (SELECT id, ts, k{part}, v - lag(v) OVER (PARTITION BY k{part} ORDER BY ts{tie}) AS d FROM e)

-- # an OVER after keeping first arrivals
SELECT id, sum(v) OVER (PARTITION BY k{part} ORDER BY ts) FROM (FROM e QUALIFY row_number() OVER (PARTITION BY k{part}{arrival}) = 1)

-- # a window after keeping the earliest
SELECT {minute} AS w, count(*), list(id{arrival}) FROM (FROM e QUALIFY row_number() OVER (PARTITION BY k{part} ORDER BY ts{tie}) = 1) GROUP BY ALL

-- # a window after lag and a filter
SELECT {minute} AS w, g, max(d) FROM (SELECT id, ts, g, v - lag(v) OVER (PARTITION BY k{part} ORDER BY ts{tie}) AS d FROM e) WHERE d <> 0 GROUP BY ALL
