-- Interval joins, semi and anti joins, and inner joins with no bound.
-- suite: final

-- # an interval join
SELECT a.id, b.id, b.ts - a.ts FROM a JOIN b ON a.k = b.k AND b.ts BETWEEN a.ts AND a.ts + INTERVAL 10 SECOND

-- # LEFT, with strict bounds
SELECT a.*, b.id AS b FROM a LEFT JOIN b ON a.k = b.k AND b.ts > a.ts - INTERVAL 4 SECOND AND b.ts < a.ts + INTERVAL 6 SECOND

-- # RIGHT, with a condition on each side and on both
SELECT a.id, b.id FROM a RIGHT JOIN b
ON a.k = b.k AND a.v > 0 AND b.v < 3 AND a.v <> b.v AND a.ts + INTERVAL 2 SECOND <= b.ts AND b.ts - a.ts <= INTERVAL 20 SECOND

-- # FULL, with NULL keys that match, and a WHERE
SELECT a.id, b.id FROM a FULL JOIN b ON a.k IS NOT DISTINCT FROM b.k AND b.ts BETWEEN a.ts AND a.ts + INTERVAL 3 SECOND
WHERE a.v IS DISTINCT FROM 1

-- # SEMI
FROM a SEMI JOIN b ON a.k = b.k AND b.ts BETWEEN a.ts - INTERVAL 5 SECOND AND a.ts WHERE v > 0

-- # NOT EXISTS
SELECT id FROM a WHERE v < 4 AND NOT EXISTS (FROM b WHERE k = a.k AND v > 0 AND ts BETWEEN a.ts AND a.ts + INTERVAL 10 SECOND)

-- # IN and NOT EXISTS
SELECT id FROM a
WHERE k IN (SELECT k FROM b WHERE b.ts BETWEEN a.ts AND a.ts + INTERVAL 20 SECOND)
  AND NOT EXISTS (SELECT 1 FROM c JOIN dim USING (k) WHERE c.k = a.k AND label > 'X' AND c.ts BETWEEN a.ts - INTERVAL 5 SECOND AND a.ts)

-- # a bound that is a column, in WHERE
SELECT a.id, b.id FROM a, b WHERE a.k = b.k AND b.ts BETWEEN a.ts AND a.till AND b.v > 0

-- # a bound that may be endless
SELECT a.id, b.id FROM a LEFT JOIN b ON a.k = b.k AND b.ts >= a.ts AND b.ts < coalesce(a.till, 'infinity')

-- # a band with no key
SELECT a.id, b.id FROM a LEFT JOIN b ON a.ts - b.ts BETWEEN INTERVAL 0 SECOND AND INTERVAL 2 SECOND

-- # a stream with itself
SELECT x.id, y.id FROM a x LEFT JOIN a y ON x.k = y.k AND x.id <> y.id AND y.ts BETWEEN x.ts AND x.ts + INTERVAL 8 SECOND

-- # a CTE twice, under one name
WITH big AS (SELECT id AS n, k, ts AS t FROM a WHERE v > 0)
SELECT n FROM big WHERE NOT EXISTS (FROM big later WHERE k = big.k AND t > big.t AND t <= big.t + INTERVAL 9 SECOND)

-- # three streams and a table
SELECT a.id, b.id, c.id, label FROM a
JOIN dim ON a.k = dim.k
ANTI JOIN dim d ON d.k = a.k AND d.label = 'X' AND a.v = 0
LEFT JOIN b ON b.k = dim.k AND b.ts BETWEEN a.ts AND a.ts + INTERVAL 6 SECOND
FULL JOIN c ON c.k = a.k AND c.ts BETWEEN a.ts - INTERVAL 3 SECOND AND a.ts + INTERVAL 3 SECOND

-- # joins in parentheses, and a table function after them
SELECT a.id, b.id, c.id, n FROM a
LEFT JOIN (b JOIN c ON b.k = c.k AND c.ts BETWEEN b.ts AND b.ts + INTERVAL 9 SECOND) ON a.v = c.v AND b.ts BETWEEN a.ts AND a.till,
unnest([a.v, c.v]) u(n)

-- # OVER after an anti join
SELECT id, lead(id) OVER (PARTITION BY k ORDER BY ts{tie}), sum(v) OVER (PARTITION BY k ORDER BY ts)
FROM (FROM a ANTI JOIN b ON a.k = b.k AND b.ts BETWEEN a.ts AND a.ts + INTERVAL 4 SECOND)

-- # a join after OVER and after a deduplication
SELECT x.id, x.before, y.id
FROM (SELECT *, lag(v) OVER (PARTITION BY k ORDER BY ts{tie}) AS before FROM a) x
LEFT JOIN (SELECT DISTINCT ON (k, v) * FROM b{arrival}) y ON x.k = y.k AND y.ts BETWEEN x.ts AND x.ts + INTERVAL 30 SECOND

-- # an inner join with no bound
SELECT a.id, b.id, c.id FROM a JOIN b USING (k, v) JOIN c ON c.id = a.id + b.id AND c.ts >= a.ts

-- # equal times are only a key
SELECT * FROM (SELECT id, ts FROM a) NATURAL JOIN (SELECT ts, v FROM b)

-- # streams listed in any order
SELECT a.id, b.id, c.id FROM a, b, c WHERE a.id = c.id AND b.v = c.v

-- # a key from a list, and EXISTS with a LIMIT
SELECT a.id, b.id FROM a, unnest([a.v, a.v + 1]) t(u) JOIN b ON u = b.v
WHERE b.ts BETWEEN a.ts AND a.till AND EXISTS (FROM c WHERE c.k = a.k AND c.ts BETWEEN a.ts AND a.till LIMIT 1)
