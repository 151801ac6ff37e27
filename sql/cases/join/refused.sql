-- Joins and set operations that are refused at plan time.
-- suite: final

-- # updates of an outer join
-- options: {"emit": "updates"}
FROM a LEFT JOIN b USING (k)
-- error: NOT_SUPPORTED emit='changes'

-- # arrival order in overlapping windows, before a join
FROM a JOIN (SELECT k, list(v) FROM b GROUP BY k, HOP(ts, INTERVAL 1 SECOND, INTERVAL 2 SECOND)) USING (k)
-- error: NOT_SUPPORTED order-dependent

-- # a name that no stream has
FROM a JOIN bb USING (k)
-- error: BIND_ERROR bb

-- # a column that one side lacks
FROM a JOIN b ON a.k = b.nope
-- error: BIND_ERROR nope

-- # sides of differing width
SELECT k FROM a UNION ALL SELECT k, v FROM b
-- error: BIND_ERROR same number
