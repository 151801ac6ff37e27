-- Forms of a single-table SELECT. tests/operators/test_changes.py compares each with DuckDB, at the flush and as changes.

-- # PIVOT with aliases, bare names and NULL
PIVOT e ON k IN ('a', b AS bee, NULL) USING sum(v) AS s, round(avg(x),2) GROUP BY g

-- # PIVOT on two keys at once, with an alias
FROM e PIVOT (sum(v) FOR (k,g) IN (('a',1),('b',2) AS z)) p(q)

-- # PIVOT with no USING
PIVOT (SELECT k, g FROM e) ON k IN ('a','c')

-- # PIVOT on two lists
PIVOT (SELECT k, g, v FROM e) ON k IN ('a','c'), g IN (0,1) USING sum(v)

-- # PIVOT compares as text
PIVOT e ON g IN ('01',1.0,2) USING avg(x) GROUP BY k ORDER BY k LIMIT 2

-- # PIVOT of a CTE's groups
WITH t AS (SELECT k,g,count(*) n FROM e GROUP BY ALL) PIVOT t ON g IN (0,1,2) USING max(n)

-- # PIVOT on an expression
PIVOT e ON (v>0) IN (true,false) USING count(*), sum(v) GROUP BY k

-- # UNPIVOT
UNPIVOT e ON g, v AS w INTO NAME n VALUE z

-- # UNPIVOT of pairs with NULLs
FROM e UNPIVOT INCLUDE NULLS ((p,q) FOR n IN ((g,v) AS a, (v,x)))

-- # UNPIVOT of pairs
FROM e UNPIVOT ((p,q) FOR n IN ((g,v) AS a, (v,x)))

-- # groups of an UNPIVOT
SELECT name, sum(value) FROM (UNPIVOT e ON g, v) GROUP BY 1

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

-- # DISTINCT and LIMIT
SELECT DISTINCT k FROM e ORDER BY k LIMIT 2

-- # sorted by an OVER
SELECT id FROM e ORDER BY sum(v) OVER (PARTITION BY k), id LIMIT 5

-- # a subquery beside an OVER
SELECT id, (SELECT max(i) FROM range(5) r(i) WHERE i < v) , sum(v) OVER (PARTITION BY g) FROM e

-- # an OVER of an OVER
SELECT *, max(s) OVER (PARTITION BY g) FROM (SELECT g, k, sum(v) OVER (PARTITION BY k) s FROM e)

-- # constant partitions
SELECT 1, NULL, sum(1) OVER (PARTITION BY 1), count(NULL) OVER (PARTITION BY NULL) FROM e

-- # a column of NULL
SELECT a+1, b FROM (SELECT NULL a, count(*) b FROM e GROUP BY k) ORDER BY b DESC LIMIT 1

-- # a collated partition
SELECT id, sum(v) OVER (PARTITION BY k COLLATE NOCASE) FROM e

-- # a nested partition key
SELECT id, sum(v) OVER (PARTITION BY {'a':k,'b':[g]}) FROM e

-- # UNNEST beside an OVER
SELECT id, unnest([1,2]), count(*) OVER (PARTITION BY k) FROM e

-- # an OVER of UNNEST
SELECT u, count(*) OVER (PARTITION BY u) FROM (SELECT unnest([g,v]) u FROM e)

-- # a LIMIT in percent
SELECT id FROM e ORDER BY id DESC LIMIT 10%

-- # OFFSET alone
SELECT id FROM e ORDER BY id OFFSET 25

-- # a computed LIMIT
SELECT id FROM e ORDER BY id LIMIT (SELECT 3)

-- # the count of a LIMIT
SELECT count(*) FROM (FROM e LIMIT 7)

-- # the count of no groups
SELECT count(*) FROM (SELECT k FROM e WHERE false GROUP BY k)

-- # renamed columns
SELECT k, n FROM (SELECT k, count(*) FROM e GROUP BY k) t(k, n) QUALIFY n = max(n) OVER ()

-- # repeated names
SELECT n, n FROM (SELECT count(*) n, count(*) n FROM e GROUP BY k) ORDER BY 1 LIMIT 3

-- # groups joined with a table
SELECT t.n, r.i, count(*) FROM (SELECT count(*) n FROM e GROUP BY k) t JOIN range(9) r(i) ON i < n GROUP BY ALL

-- # a LIMIT of groups
SELECT k, count(*) FROM e GROUP BY k LIMIT 100

-- # the best of each grouping set
SELECT k, g, grouping(k,g), count(*) FROM e GROUP BY CUBE(k,g) QUALIFY rank() OVER (PARTITION BY grouping(k,g) ORDER BY count(*) DESC) = 1

-- # intervals and wide integers
SELECT max(d), sum(h) FROM (SELECT max(ts)-min(ts) d, sum(id::HUGEINT) h FROM e GROUP BY k)

-- # the best group
SELECT arg_max(k, s), approx_top_k(n, 1) IS NULL FROM (SELECT k, sum(x) s, count(*) n FROM e GROUP BY k)

-- # nested values under HAVING
SELECT k, map(['a'],[count(*)]), list(v ORDER BY id), to_json(max(v)) FROM e GROUP BY k HAVING count(*) > 3

-- # a key that fails on filtered rows
SELECT k::INT FROM (SELECT k FROM e GROUP BY k) WHERE k = '5' GROUP BY k::INT

-- # DISTINCT ON by arrival
SELECT DISTINCT ON (k) k, id FROM e

-- # DISTINCT ON twice
SELECT DISTINCT ON (g) g, id FROM (SELECT DISTINCT ON (k) * FROM e)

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
