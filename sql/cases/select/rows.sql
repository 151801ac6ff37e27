-- Filters, projections, CTEs, UNNEST and LIMIT.
-- suite: events

-- # every column
SELECT * FROM events

-- # filter and project, in arrival order
SELECT id, v * 2 AS twice, twice + 1 AS more, doc ->> 'n' AS n, geo.city FROM events WHERE v > 10
-- same as:
SELECT id, v * 2 AS twice, twice + 1 AS more, doc ->> 'n' AS n, geo.city FROM events WHERE v > 10 ORDER BY id

-- # star with changes
SELECT * EXCLUDE (tags, geo, doc) REPLACE (v + 1 AS v) RENAME (k AS key), geo.* FROM events

-- # a whole row
SELECT to_json(e)::VARCHAR AS j FROM (SELECT id, k FROM events) e

-- # LIMIT and OFFSET
SELECT id FROM events WHERE u > 2 LIMIT 25 OFFSET 3

-- # ORDER BY over rows
SELECT id, k FROM events ORDER BY v DESC, id LIMIT 5

-- # LIMIT in a subquery
SELECT sum(id) AS s FROM (SELECT id FROM events LIMIT 30)

-- # chained CTEs with column names
WITH a(i, key, val) AS (SELECT id, k, v FROM events WHERE id > 3), b AS (SELECT *, val * 2 AS d FROM a WHERE key <> 'b')
SELECT key, sum(d) AS s, list(i) AS ids FROM b GROUP BY key

-- # a CTE that has the stream's name
WITH events AS (SELECT * FROM events WHERE u > 3) SELECT count(*) AS n FROM events

-- # UNNEST in SELECT keeps the order of elements
SELECT k, list(tag) AS tags FROM (SELECT k, unnest(tags) AS tag FROM events) GROUP BY k

-- # UNNEST in FROM keeps the order of elements
SELECT k, list(tag) AS tags FROM events, unnest(tags) AS t(tag) GROUP BY k
-- same as:
SELECT k, list(tag) AS tags FROM (SELECT k, unnest(tags) AS tag FROM events) GROUP BY k

-- # UNNEST with no aggregate
SELECT id, unnest(tags) AS tag, unnest(geo) FROM events

-- # a table function with ordinality
SELECT id, w, o FROM events, unnest([3, 1]) WITH ORDINALITY t(w, o)
