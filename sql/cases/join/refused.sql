-- Joins and set operations that are refused at plan time.
-- suite: final

-- # no equality and no bound
FROM a JOIN b ON a.v < b.v AND b.ts >= a.ts
-- error: NOT_SUPPORTED no equality and no time bound

-- # a cross join
FROM a, b
-- error: NOT_SUPPORTED no equality and no time bound

-- # a bound on a side that may be missing
FROM a LEFT JOIN b ON b.ts BETWEEN a.ts AND a.till JOIN c ON c.ts BETWEEN b.ts AND b.till
-- error: NOT_SUPPORTED no watermark follows

-- # LATERAL
FROM a, LATERAL (FROM b WHERE a.k = b.k LIMIT 1)
-- error: NOT_SUPPORTED refers to a

-- # updates of an outer join
-- options: {"emit": "updates"}
FROM a LEFT JOIN b USING (k)
-- error: NOT_SUPPORTED emit='changes'

-- # arrival order in overlapping windows, before a join
FROM a JOIN (SELECT k, list(v) FROM b GROUP BY k, HOP(ts, INTERVAL 1 SECOND, INTERVAL 2 SECOND)) USING (k)
-- error: NOT_SUPPORTED order-dependent

-- # NOT IN
FROM a WHERE k NOT IN (SELECT k FROM b)
-- error: NOT_SUPPORTED NOT EXISTS

-- # EXISTS under OR
FROM a WHERE v = 1 OR EXISTS (FROM b WHERE b.k = a.k)
-- error: NOT_SUPPORTED inside an expression

-- # a name that no stream has
FROM a JOIN bb USING (k)
-- error: BIND_ERROR bb

-- # a column that one side lacks
FROM a JOIN b ON a.k = b.nope
-- error: BIND_ERROR nope

-- # sides of differing width
SELECT k FROM a UNION ALL SELECT k, v FROM b
-- error: BIND_ERROR same number
