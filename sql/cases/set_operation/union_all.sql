-- UNION ALL of results that are final.
-- suite: final

-- # UNION ALL
SELECT id, k FROM a UNION ALL SELECT id + 0.5, k FROM b WHERE v > 0 UNION ALL SELECT -id, NULL FROM a UNION ALL SELECT 0, k FROM dim

-- # a window over UNION ALL BY NAME
SELECT TUMBLE(ts, INTERVAL 10 SECOND) AS w, count(k), sum(v), list(id{by side})
FROM (SELECT 0 AS side, id, ts, k FROM a UNION ALL BY NAME SELECT v, ts, id, 1 AS side FROM b) WHERE id % 5 > 0 GROUP BY ALL

-- # a window over a union of a stream, a join and windows
SELECT TUMBLE(t, INTERVAL 20 SECOND) AS w, sum(n) FROM (
    SELECT ts AS t, v AS n FROM a
    UNION ALL SELECT b.ts, 100 FROM b SEMI JOIN a ON a.k = b.k AND a.ts BETWEEN b.ts AND b.till
    UNION ALL SELECT TUMBLE(ts, INTERVAL 10 SECOND), count(*) * 1000 FROM c GROUP BY 1)
GROUP BY ALL

-- # a join of a union
SELECT u.id, c.id FROM (FROM a UNION ALL FROM b) u LEFT JOIN c ON u.k = c.k AND c.ts BETWEEN u.ts AND u.ts + INTERVAL 5 SECOND
