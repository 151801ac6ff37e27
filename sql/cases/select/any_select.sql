-- Forms of a single-table SELECT that need the whole result.
-- suite: flushed

-- # DISTINCT and LIMIT
SELECT DISTINCT k FROM e ORDER BY k LIMIT 2

-- # a column of NULL
SELECT a+1, b FROM (SELECT NULL a, count(*) b FROM e GROUP BY k) ORDER BY b DESC LIMIT 1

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

-- # repeated names
SELECT n, n FROM (SELECT count(*) n, count(*) n FROM e GROUP BY k) ORDER BY 1 LIMIT 3

-- # groups joined with a table
SELECT t.n, r.i, count(*) FROM (SELECT count(*) n FROM e GROUP BY k) t JOIN range(9) r(i) ON i < n GROUP BY ALL

-- # a LIMIT of groups
SELECT k, count(*) FROM e GROUP BY k LIMIT 100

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
