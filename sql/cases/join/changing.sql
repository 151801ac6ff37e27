-- Joins of streams whose result changes.
-- suite: changing

-- # a bound that looks back by a column
SELECT a.id, b.id FROM a LEFT JOIN b ON a.k = b.k AND b.ts BETWEEN a.ts - to_seconds(a.v) AND a.ts

-- # an aggregate of an interval join
SELECT a.k, count(*), count(b.id) FROM a LEFT JOIN b ON a.k = b.k AND b.ts BETWEEN a.ts AND a.till GROUP BY ALL

-- # the best match of each row, and then an average
SELECT k, avg(best) FROM (SELECT a.id, a.k, max(b.v) AS best FROM a, b WHERE a.k = b.k AND b.ts BETWEEN a.ts AND a.till GROUP BY ALL)
GROUP BY k

-- # FULL with no bound
SELECT k, a.id, b.id FROM a FULL JOIN b USING (k, v)

-- # LEFT by keys of two types, and then an aggregate
SELECT a.k, count(b.id) FROM a LEFT JOIN b ON a.v = b.v / 2 AND a.id < b.id GROUP BY ALL

-- # NOT EXISTS with no bound, under the same name
SELECT n FROM (SELECT id AS n, v FROM a) a WHERE NOT EXISTS (FROM b a WHERE a.v = 4 AND a.id = n + 1) AND v + 0 IN (SELECT max(v) FROM c GROUP BY k)
-- same as:
SELECT id FROM a WHERE NOT EXISTS (FROM b WHERE b.v = 4 AND b.id = a.id + 1) AND v IN (SELECT max(v) FROM c GROUP BY k)

-- # rows with their key's total
SELECT id, total FROM a JOIN (SELECT k, sum(v) AS total FROM b GROUP BY k) USING (k) WHERE total > v

-- # two changing sides and a third
WITH last AS (FROM a QUALIFY row_number() OVER (PARTITION BY k ORDER BY id DESC) = 1)
SELECT last.id, n, c.id FROM last FULL JOIN (SELECT v, count(*) AS n FROM b GROUP BY v) t ON last.v = t.v
LEFT JOIN c ON c.id = n ORDER BY ALL LIMIT 6

-- # ASOF forward, and by a number
SELECT a.id, b.id FROM a ASOF LEFT JOIN b ON a.k = b.k AND a.id <= b.id

-- # a window by a time that no watermark follows
SELECT TUMBLE(b.ts, INTERVAL 20 SECOND) AS w, count(*) FROM a LEFT JOIN b ON a.k = b.k AND b.ts BETWEEN a.ts AND a.till GROUP BY ALL

-- # a stream by two times
SELECT x.id, y.id FROM a x LEFT JOIN a y ON x.k = y.k AND y.ts BETWEEN x.till AND x.till + INTERVAL 9 SECOND
