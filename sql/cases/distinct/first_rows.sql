-- DISTINCT, and keeping the first row of each key.
-- suite: events

-- # keep the first of each key
SELECT id, u FROM events QUALIFY row_number() OVER (PARTITION BY u, k) = 1
-- same as:
SELECT id, u FROM events QUALIFY row_number() OVER (PARTITION BY u, k ORDER BY id) = 1 ORDER BY id

-- # DISTINCT ON
SELECT DISTINCT ON (u) u, id FROM events WHERE v > 0
-- same as:
SELECT u, min(id) AS id FROM events WHERE v > 0 GROUP BY u ORDER BY 2

-- # keep the first, in a subquery
SELECT k, sum(v) AS s FROM (SELECT *, row_number() OVER (PARTITION BY u) AS rn FROM events) WHERE rn = 1 GROUP BY k
-- same as:
SELECT k, sum(v) AS s FROM (SELECT *, row_number() OVER (PARTITION BY u ORDER BY id) AS rn FROM events) WHERE rn = 1 GROUP BY k

-- # keep the earliest by time
SELECT id, u FROM events QUALIFY row_number() OVER (PARTITION BY u ORDER BY ts) = 1
-- same as:
SELECT id, u FROM events QUALIFY row_number() OVER (PARTITION BY u ORDER BY ts, id) = 1

-- # DISTINCT before an aggregate
SELECT k, count(*) AS n FROM (SELECT DISTINCT k, u FROM events) GROUP BY k

-- # DISTINCT ON means an alias before a column
SELECT DISTINCT ON (u) u % 2 AS u, id FROM events
-- same as:
SELECT u % 2 AS u, min(id) AS id FROM events GROUP BY u % 2 ORDER BY id

-- # DISTINCT ON an alias, over groups
SELECT DISTINCT ON (u) u % 2 AS u, count(*) > 0 AS seen FROM events GROUP BY events.u

-- # a DISTINCT constant is no ordinal
SELECT count(*) AS n FROM (SELECT DISTINCT 7 AS seven, k FROM events)
