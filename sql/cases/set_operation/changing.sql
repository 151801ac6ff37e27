-- Set operations whose result changes.
-- suite: changing

-- # UNION
SELECT k, v FROM a UNION SELECT k, v FROM b UNION SELECT k, 7 FROM dim

-- # INTERSECT and EXCEPT
SELECT k, v FROM a INTERSECT SELECT k, v FROM b EXCEPT SELECT k, v FROM c WHERE id % 2 = 0

-- # INTERSECT ALL and EXCEPT ALL
(SELECT k FROM a INTERSECT ALL SELECT k FROM b) EXCEPT ALL SELECT k FROM dim ORDER BY k LIMIT 30

-- # a union of rows and totals
SELECT k, v FROM a UNION ALL SELECT k, sum(v) FROM b GROUP BY k UNION ALL SELECT 'all', count(*) FROM a
