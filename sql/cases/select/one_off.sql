-- Queries that ubik_duck.sql rewrites and runs once, with no stream.
-- suite: one-off

-- # names of method calls, casts and lambdas
SELECT first(v), v.sum(), 1::double, list_transform(['a'], lambda x: x.upper()) FROM e

-- # aggregates in subqueries
SELECT id, (SELECT list(rn + v) FROM n), ARRAY(SELECT rn FROM n) FROM e ORDER BY id

-- # COLUMNS in aggregates
SELECT first(COLUMNS('id|v')), max(COLUMNS('id|v')) FROM e

-- # a percentage as LIMIT
SELECT k, first(v) FROM e GROUP BY k ORDER BY k LIMIT 50%

-- # an aggregate of DESCRIBE
SELECT list(column_name) FROM (DESCRIBE e)

-- # DESCRIBE
DESCRIBE SELECT 1 AS a
