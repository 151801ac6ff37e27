-- OVER in any order and with any frame.
-- suite: flushed

-- # row numbers by arrival
SELECT row_number() OVER ()  FROM e

-- # the count of all rows
SELECT count(*) OVER () FROM e

-- # the sum of all rows
SELECT id, sum(v) OVER () FROM e

-- # lag and lead by arrival
SELECT id, lag(v) OVER (), lead(v, 2, 0) OVER () FROM e

-- # a frame by arrival
SELECT id, sum(v) OVER (ROWS BETWEEN 1 PRECEDING AND 1 FOLLOWING) FROM e

-- # GROUPS and EXCLUDE
SELECT id, sum(v) OVER w, avg(v) OVER w FROM e WINDOW w AS (PARTITION BY k ORDER BY v GROUPS BETWEEN 1 PRECEDING AND CURRENT ROW EXCLUDE TIES)

-- # relative ranks
SELECT id, percent_rank() OVER (ORDER BY v), cume_dist() OVER (PARTITION BY g ORDER BY v DESC NULLS FIRST) FROM e

-- # IGNORE NULLS
SELECT id, nth_value(v, 2 IGNORE NULLS) OVER (ORDER BY id), last_value(k IGNORE NULLS) OVER (ORDER BY id) FROM e

-- # fill
SELECT id, fill(v) OVER (ORDER BY id) FROM e

-- # lists in frames
SELECT id, list(v ORDER BY x) OVER (PARTITION BY k), string_agg(k, ',') OVER (ORDER BY id ROWS 2 PRECEDING) FROM e

-- # DISTINCT in a frame
SELECT id, count(DISTINCT v) OVER (PARTITION BY g ORDER BY id), mad(x) OVER (ORDER BY id ROWS 3 PRECEDING) FROM e

-- # quantiles and FILTER
SELECT id, quantile_cont(v, [0.25,0.5]) OVER (PARTITION BY g), sum(v) FILTER (WHERE x>.5) OVER (ORDER BY id) FROM e

-- # a frame that varies
SELECT id, sum(v) OVER (ORDER BY id ROWS BETWEEN id%3 PRECEDING AND CURRENT ROW) FROM e

-- # a rank with its own order
SELECT id, rank(ORDER BY v) OVER (ORDER BY id ROWS BETWEEN 2 PRECEDING AND 2 FOLLOWING) FROM e

-- # ranks of groups
SELECT k, sum(v), rank() OVER (ORDER BY sum(v)) FROM e GROUP BY k ORDER BY 3, 1

-- # DISTINCT of an OVER
SELECT DISTINCT k, sum(v) OVER (PARTITION BY k) FROM e

-- # sorted by an OVER
SELECT id FROM e ORDER BY sum(v) OVER (PARTITION BY k), id LIMIT 5

-- # a subquery beside an OVER
SELECT id, (SELECT max(i) FROM range(5) r(i) WHERE i < v) , sum(v) OVER (PARTITION BY g) FROM e

-- # an OVER of an OVER
SELECT *, max(s) OVER (PARTITION BY g) FROM (SELECT g, k, sum(v) OVER (PARTITION BY k) s FROM e)

-- # constant partitions
SELECT 1, NULL, sum(1) OVER (PARTITION BY 1), count(NULL) OVER (PARTITION BY NULL) FROM e

-- # a collated partition
SELECT id, sum(v) OVER (PARTITION BY k COLLATE NOCASE) FROM e

-- # a nested partition key
SELECT id, sum(v) OVER (PARTITION BY {'a':k,'b':[g]}) FROM e

-- # UNNEST beside an OVER
SELECT id, unnest([1,2]), count(*) OVER (PARTITION BY k) FROM e

-- # an OVER of UNNEST
SELECT u, count(*) OVER (PARTITION BY u) FROM (SELECT unnest([g,v]) u FROM e)

-- # renamed columns
SELECT k, n FROM (SELECT k, count(*) FROM e GROUP BY k) t(k, n) QUALIFY n = max(n) OVER ()

-- # the best of each grouping set
SELECT k, g, grouping(k,g), count(*) FROM e GROUP BY CUBE(k,g) QUALIFY rank() OVER (PARTITION BY grouping(k,g) ORDER BY count(*) DESC) = 1

-- # to the end of the partition
SELECT id, sum(v) OVER (ORDER BY ts RANGE BETWEEN INTERVAL 1 MINUTE PRECEDING AND UNBOUNDED FOLLOWING) FROM e

-- # by time, descending
SELECT id, lag(id) OVER (PARTITION BY k ORDER BY ts DESC, id) FROM e

-- # the second row
SELECT * FROM (SELECT id, row_number() OVER (PARTITION BY k ORDER BY id) r FROM e) WHERE r = 2

-- # no row
SELECT * FROM (SELECT id, row_number() OVER (PARTITION BY k ORDER BY id) r FROM e WHERE v > 0) WHERE r = 0

-- # the whole row
SELECT e FROM e QUALIFY row_number() OVER (ORDER BY id DESC) <= 2
