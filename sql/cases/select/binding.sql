-- Names, constants and clauses that must be bound as DuckDB binds them.
-- suite: small

-- # another table's rn is no deduplication
SELECT id FROM (SELECT *, row_number() OVER (PARTITION BY k) rn FROM e) JOIN n r USING (k) WHERE r.rn = 1 ORDER BY id

-- # DISTINCT by a column that is not selected
SELECT DISTINCT k FROM e ORDER BY id

-- # DISTINCT of a constant over no rows
SELECT DISTINCT 1 FROM e WHERE id < 0

-- # GROUP BY ALL of a constant
SELECT 1 FROM e GROUP BY ALL

-- # a percentage as LIMIT
SELECT k, count(*) FROM e GROUP BY k ORDER BY 2 DESC, 1 LIMIT 50% OFFSET 1

-- # keywords that call functions
SELECT id, current_date IS NULL, current_schema, user, current_user FROM e

-- # the clock keeps its name
SELECT current_date, current_timestamp, localtime FROM e WHERE id < 0

-- # REPLACE of a name in two tables
SELECT * REPLACE (upper(e.k) AS k) FROM e JOIN n ON e.k = n.k ORDER BY id

-- # a PIVOT beside the stream
SELECT id, p.* FROM e, n PIVOT (sum(rn) FOR k IN ('a', 'b')) p ORDER BY id

-- # a nested join that is only tested
SELECT k, count(*) FROM e SEMI JOIN (n JOIN n m USING (k)) ON v = m.rn GROUP BY e.k ORDER BY 1

-- # names in a subquery on tables
SELECT * FROM e, (SELECT [x FOR x IN [1]], 1::double) ORDER BY id

-- # constant expressions as parameters
SELECT 0.5 AS p, quantile_cont(v, p), max(v, 1 + 1), min(v, (SELECT 2)), quantile_cont(v, list_transform([1, 3], lambda x: x / 4)), string_agg(k,
chr(45) || '>') FROM e

-- # levels from the top, with 0 among them
SELECT quantile_cont(id, [0, 0.3] ORDER BY id DESC), quantile_disc(id, [1, 0] ORDER BY id DESC),
quantile_cont(id, [0, 0] ORDER BY id DESC), percentile_cont([0.3, 0]) WITHIN GROUP (ORDER BY id DESC),
percentile_disc(0) WITHIN GROUP (ORDER BY id DESC) FROM e
