-- ASOF joins of streams.
-- suite: final

-- # ASOF, with ties
SELECT a.id, b.id FROM a ASOF LEFT JOIN b ON a.k = b.k AND a.ts >= b.ts
-- same as:
SELECT a.id, b.id FROM a ASOF LEFT JOIN (SELECT DISTINCT ON (k, ts) * FROM b ORDER BY id) b ON a.k = b.k AND a.ts >= b.ts

-- # ASOF with USING, into a window
SELECT TUMBLE(ts, INTERVAL 20 SECOND) AS w, count(*), max(r.t) FROM a ASOF JOIN (SELECT k, ts, ts AS t FROM b) r USING (k, ts)
WHERE v > 0 GROUP BY ALL

-- # ASOF with no key, strictly before, on itself
SELECT x.id, y.ts FROM a x ASOF JOIN a y ON y.ts < x.ts WHERE y.ts > x.ts - INTERVAL 4 SECOND
