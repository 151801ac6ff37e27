-- A step whose result changes, after an OVER that is ordered by event time.
-- suite: over, then changing
-- options: {"emit": "changes"}
-- options: {"emit": "final"}

-- # GROUP BY
SELECT g, sum(d), count(*) FROM (SELECT id, ts AS t, g, lead(v) OVER (PARTITION BY k{part} ORDER BY ts{tie}) AS d FROM e) GROUP BY g

-- # ORDER BY with LIMIT
SELECT id, d FROM (SELECT id, ts, g, v - lag(v) OVER (PARTITION BY k{part} ORDER BY ts{tie}) AS d FROM e) ORDER BY d DESC, id LIMIT 4

-- # ORDER BY alone
SELECT id, lead(v) OVER (PARTITION BY k{part} ORDER BY ts{tie}) AS d FROM e ORDER BY d, id

-- # DISTINCT
SELECT DISTINCT d FROM (SELECT id, ts, g, v - lag(v) OVER (PARTITION BY k{part} ORDER BY ts{tie}) AS d FROM e)

-- # a count over whole partitions
SELECT id, count(*) OVER (PARTITION BY d) FROM (SELECT id, ts AS t, g, lead(v) OVER (PARTITION BY k{part} ORDER BY ts{tie}) AS d FROM e)

-- # DISTINCT ON
SELECT DISTINCT ON (g) g, id FROM (SELECT id, ts AS t, g, lead(v) OVER (PARTITION BY k{part} ORDER BY ts{tie}) AS d FROM e) ORDER BY g, d, id

-- # groups of windows
SELECT g, max(n) FROM (SELECT {minute}, g, count(d) AS n FROM (SELECT id, ts, g, v - lag(v) OVER (PARTITION BY k{part} ORDER BY ts{tie}) AS d
FROM e) GROUP BY ALL) GROUP BY g
