-- Steps that have no incremental rule, which DuckDB runs again. tests/plan/test_recompute.py checks by what keys.
-- suite: changing

-- # a correlated scalar subquery
SELECT id FROM a WHERE v > (SELECT avg(v) FROM b WHERE b.k = a.k)

-- # a share of the total
SELECT k, sum(v) / (SELECT sum(v) FROM a) AS share FROM a GROUP BY k

-- # a correlated subquery of each group
SELECT k, count(*) AS n FROM a GROUP BY k HAVING count(*) >= (SELECT count(*) FROM b WHERE b.k = a.k) - 9

-- # a subquery as a key and in an aggregate
SELECT (SELECT max(v) FROM b WHERE b.k = a.k) AS top, sum((SELECT count(*) FROM c WHERE c.v = a.v)) AS n FROM a GROUP BY 1

-- # a subquery under GROUP BY ALL
SELECT (SELECT max(v) FROM b WHERE b.k = a.k) AS top, count(*) AS n FROM a GROUP BY ALL

-- # a subquery in ORDER BY and in LIMIT
SELECT id FROM a ORDER BY (SELECT count(*) FROM b WHERE b.v = a.v), id LIMIT (SELECT 3 + count(DISTINCT k) FROM c)

-- # a rank that is looked up
SELECT id, rank() OVER (ORDER BY id) IN (SELECT v FROM b) AS is_listed FROM a

-- # NOT IN, which one NULL voids
SELECT id, v NOT IN (SELECT v FROM b WHERE id > 30) AS is_new FROM a

-- # EXISTS under OR
SELECT id FROM a WHERE v = 1 OR EXISTS (FROM b WHERE b.k = a.k AND b.v > a.v)

-- # a join, a test and a subquery
SELECT a.id, b.id FROM a JOIN b USING (k)
WHERE a.v IN (SELECT v FROM c) AND b.v < (SELECT max(v) FROM c WHERE c.k = b.k)

-- # a subquery in a join's condition
SELECT a.id, b.id FROM a JOIN b ON a.k = b.k AND b.v = (SELECT max(v) FROM c WHERE c.k = a.k)

-- # a test of a subquery that has one of its own
SELECT id FROM a WHERE k IN (SELECT k FROM b WHERE v >= (SELECT avg(v) FROM c WHERE c.k = b.k))

-- # the latest row for each, by LATERAL
SELECT a.id, l.id FROM a LEFT JOIN LATERAL (FROM b WHERE b.k = a.k AND b.id < a.id ORDER BY id DESC LIMIT 1) l ON true

-- # a CTE within a correlated subquery
SELECT id, (WITH own AS (FROM b WHERE b.k = a.k) SELECT count(*) FROM own x, own y WHERE x.v < y.v) AS n FROM a

-- # no equality and no bound
SELECT a.id, b.id FROM a JOIN b ON a.v < b.v AND b.ts >= a.ts

-- # a bound on a side that may be missing
SELECT a.id, b.id, c.id FROM a LEFT JOIN b ON b.ts BETWEEN a.ts AND a.till JOIN c ON c.ts BETWEEN b.ts AND b.till

-- # a full join by a range
SELECT a.id, b.id FROM a FULL JOIN b ON b.id BETWEEN a.v * 9 AND a.v * 9 + 1

-- # keys of two types
SELECT id, (SELECT count(*) FROM b WHERE b.v::DOUBLE / 2 = a.v) AS n FROM a

-- # a table on the kept side
SELECT label, count(id) AS n FROM dim LEFT JOIN a USING (k) GROUP BY label

-- # a full join with a table
SELECT k, id, label FROM a FULL JOIN dim USING (k)

-- # a table that is tested against a stream
SELECT label FROM dim WHERE k IN (SELECT k FROM a WHERE v = 4)

-- # a series with its gaps filled by windows
SELECT minute, coalesce(n, 0) AS n
FROM range(TIMESTAMP '2026-01-01', TIMESTAMP '2026-01-01 00:05', INTERVAL 20 SECOND) r(minute)
LEFT JOIN (SELECT TUMBLE(ts, INTERVAL 20 SECOND) AS minute, count(*) AS n FROM a GROUP BY 1) USING (minute)

-- # no FROM
SELECT (SELECT count(*) FROM a) - (SELECT count(*) FROM b WHERE v > 1) AS ahead

-- # a recursive CTE
WITH RECURSIVE up(id, v, depth) AS (
    SELECT id, v, 0 FROM a WHERE id > 30 UNION ALL SELECT a.id, a.v, depth + 1 FROM up JOIN a ON a.id = up.v WHERE depth < 3)
SELECT depth, count(*) AS n FROM up GROUP BY depth

-- # a recursive CTE with a key, and one within it
WITH RECURSIVE best(v, id) USING KEY (v) AS (
    SELECT v, min(id) FROM a WHERE v IS NOT NULL GROUP BY v
    UNION (WITH last AS (FROM best) SELECT v, last.id + 1 FROM last JOIN recurring.best USING (v) WHERE last.id < 9))
FROM best

-- # ASOF with no key and one more condition
SELECT a.id, b.id FROM a ASOF JOIN b ON a.id >= b.id AND b.v <> 2

-- # ASOF with a key and one more condition
SELECT a.id, b.id FROM a ASOF LEFT JOIN b ON a.k = b.k AND a.id >= b.id AND b.v <> a.v

-- # a positional join
SELECT a.id, b.v FROM a POSITIONAL JOIN b

-- # a collated key
SELECT count(*) AS n FROM a GROUP BY CASE WHEN v > 1 THEN upper(k) ELSE k END COLLATE nocase

-- # a collated column of a subquery
SELECT lower(name), count(*) AS n FROM (SELECT CASE WHEN v > 1 THEN upper(k) ELSE k END COLLATE nocase AS name FROM a) GROUP BY name

-- # a collated column of groups
SELECT count(DISTINCT name) AS n FROM (SELECT CASE WHEN v > 1 THEN upper(k) ELSE k END COLLATE nocase AS name FROM a GROUP BY k, v)

-- # a join by a collated column
SELECT x.id, b.id FROM (SELECT id, upper(k) COLLATE nocase AS k FROM a) x JOIN b USING (k)

-- # a collated key beside a window
SELECT count(*) AS n FROM a WHERE ts IS NOT NULL
GROUP BY CASE WHEN v > 1 THEN upper(k) ELSE k END COLLATE nocase, TUMBLE(ts, INTERVAL 20 SECOND)

-- # deduplication beside UNNEST
SELECT unnest([id, -id]) AS n FROM a QUALIFY row_number() OVER (PARTITION BY id) = 1

-- # the fields of a struct as keys
SELECT DISTINCT unnest({'k': k, 'v': v}) FROM a

-- # an unpacked star
SELECT coalesce(*COLUMNS('^(v|id)$')) AS first FROM a ORDER BY ALL

-- # UNPIVOT of COLUMNS
SELECT name, sum(value) AS total FROM (UNPIVOT a ON COLUMNS('^(v|id)$')) GROUP BY name
