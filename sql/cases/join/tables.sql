-- A stream joined with tables.
-- suite: events

-- # inner join
SELECT label, sum(v) AS s, first(id) AS lead FROM events JOIN names USING (k) GROUP BY label
-- same as:
SELECT label, sum(v) AS s, min(id) AS lead FROM events JOIN names USING (k) GROUP BY label

-- # left join, with both keys
SELECT e.id, e.k, n.* FROM events e LEFT JOIN names n ON e.k = n.k
-- same as:
SELECT e.id, e.k, n.* FROM events e LEFT JOIN names n ON e.k = n.k ORDER BY id

-- # star over a join
SELECT * FROM (SELECT id, k FROM events) e JOIN names n ON e.k = n.k

-- # the stream on the right
SELECT n.label, count(*) AS n FROM names n JOIN events e ON e.k = n.k GROUP BY n.label

-- # semi and anti joins
SELECT u, count(*) AS n FROM events SEMI JOIN names USING (k) ANTI JOIN (VALUES (3)) t(w) ON u = w GROUP BY u

-- # ASOF, chained
SELECT label, sum(v * rate) AS s FROM events e ASOF JOIN rates r ON e.ts >= r.since LEFT JOIN names USING (k) GROUP BY label

-- # subqueries on tables
SELECT id FROM events WHERE k IN (SELECT k FROM names) AND x < (SELECT avg(rate) FROM rates)

-- # two streams
SELECT * FROM events JOIN others USING (k)
-- error: BIND_ERROR name no stream

-- # a self-join
SELECT a.id, b.id FROM events a JOIN events b USING (k, u)

-- # a union
SELECT k FROM events UNION ALL SELECT k FROM names
