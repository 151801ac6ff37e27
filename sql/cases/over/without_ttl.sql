-- An OVER that is ordered by event time, where DuckDB's answer cannot follow a state_ttl.
-- suite: over
-- seeds: 1

-- # no PARTITION BY
SELECT id, sum(v) OVER (ORDER BY ts), lead(v) OVER (ORDER BY ts{tie}), lag(v) OVER (ORDER BY ts{tie}) FROM e

-- # two partitionings, after a filter
SELECT id, lead(v) OVER (PARTITION BY k{part} ORDER BY ts{tie}), lead(x) OVER (PARTITION BY g % 2 ORDER BY ts{tie}) FROM e WHERE id % 5 > 0
-- late rows count where: id % 5 > 0

-- # a range after lead, by a renamed time
SELECT id, sum(d) OVER (PARTITION BY g ORDER BY t RANGE INTERVAL 5 SECOND PRECEDING)
FROM (SELECT id, ts AS t, g, lead(v) OVER (PARTITION BY k{part} ORDER BY ts{tie}) AS d FROM e)

-- # after UNNEST
SELECT id, i, sum(i) OVER (PARTITION BY k ORDER BY ts) FROM (SELECT *, unnest(range(g)) AS i FROM e)
-- late rows count where: g > 0

-- # lag after keeping first arrivals
SELECT id, lag(v) OVER (PARTITION BY k{part} ORDER BY ts{tie}) FROM (FROM e QUALIFY row_number() OVER (PARTITION BY id // 2{arrival}) = 1)
