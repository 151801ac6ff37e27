-- Results that change, compared after every commit.
-- suite: changes
-- seeds: 0 1 2

-- # the top groups
SELECT k, count(*) AS n FROM e GROUP BY k ORDER BY n DESC, k LIMIT 2

-- # groups with LIMIT and OFFSET
SELECT g, sum(v) AS s FROM e GROUP BY g ORDER BY s, g LIMIT 2 OFFSET 1

-- # the last row of each key
FROM e QUALIFY row_number() OVER (PARTITION BY k ORDER BY ts DESC{tie}) = 1

-- # the top two rows of each key
FROM (SELECT id, k, row_number() OVER (PARTITION BY k ORDER BY v DESC{tie}) AS r FROM e) WHERE r <= 2

-- # a rank with ties, and another condition
SELECT id, g FROM e QUALIFY rank() OVER (PARTITION BY g % 2 ORDER BY v) < 3 AND id % 3 > 0

-- # DISTINCT ON in an order
SELECT DISTINCT ON (k) k, id FROM e ORDER BY k, v DESC{tie}

-- # rows with LIMIT and OFFSET
SELECT id, v FROM e ORDER BY v DESC{tie} LIMIT 3 OFFSET 2

-- # ORDER BY alone
SELECT id, v FROM e ORDER BY v

-- # HAVING
SELECT k, g FROM e GROUP BY k, g HAVING sum(v) > 0

-- # a result without its key
SELECT sum(v) AS s FROM e GROUP BY k

-- # no GROUP BY
SELECT count(*), median(v), avg(x) FROM e WHERE g = 1

-- # ROLLUP
SELECT k, g, sum(x) FROM e GROUP BY ROLLUP (k, g)

-- # DISTINCT
SELECT DISTINCT k, v > 0 FROM e

-- # DISTINCT over groups
SELECT DISTINCT n FROM (SELECT k, g, count(*) AS n, sum(v) AS total, sum(x) AS real FROM e GROUP BY k, g)

-- # an aggregate of filtered groups
SELECT sum(total), max(total), min(real), count(*) FROM (SELECT k, g, count(*) AS n, sum(v) AS total, sum(x) AS real FROM e GROUP BY k, g)
WHERE total > 0

-- # groups of groups
SELECT n, count(*) AS c, list(k ORDER BY k) AS ks FROM (SELECT k, g, count(*) AS n, sum(v) AS total, sum(x) AS real FROM e GROUP BY k, g) GROUP BY n

-- # the top groups of groups
SELECT n, count(*) AS c FROM (SELECT k, g, count(*) AS n, sum(v) AS total, sum(x) AS real FROM e GROUP BY k, g) GROUP BY n ORDER BY c DESC, n LIMIT 2

-- # CUBE over groups
SELECT k, n % 2, max(real) FROM (SELECT k, g, count(*) AS n, sum(v) AS total, sum(x) AS real FROM e GROUP BY k, g) GROUP BY k, CUBE (n % 2)

-- # a dense rank over groups
SELECT k, g, total FROM (SELECT k, g, count(*) AS n, sum(v) AS total, sum(x) AS real FROM e GROUP BY k, g)
QUALIFY dense_rank() OVER (PARTITION BY k ORDER BY total DESC) = 1

-- # UNNEST over groups
SELECT k, unnest(range(n % 3)) AS i FROM (SELECT k, g, count(*) AS n, sum(v) AS total, sum(x) AS real FROM e GROUP BY k, g)

-- # three levels of aggregates
SELECT max(c) FROM (SELECT k, count(*) AS c FROM (SELECT k, g, count(*) AS n, sum(v) AS total, sum(x) AS real FROM e GROUP BY k, g)
WHERE total < 0 GROUP BY k)

-- # DISTINCT ON over groups
SELECT DISTINCT ON (g) g, k FROM (SELECT k, g, count(*) AS n, sum(v) AS total, sum(x) AS real FROM e GROUP BY k, g) ORDER BY g, total, k

-- # a share of the total
SELECT k, sum(v) / sum(sum(v) + 1000) OVER () AS share FROM e GROUP BY k

-- # aggregates over whole partitions
SELECT id, count(*) OVER (PARTITION BY k) AS n, max(v) OVER (PARTITION BY k, g) AS m FROM e

-- # a running sum and ntile
SELECT id, sum(v) OVER (PARTITION BY g ORDER BY v, id), ntile(3) OVER (PARTITION BY g ORDER BY id) FROM e

-- # groups of each key's last row
SELECT g, sum(v) FROM (FROM e QUALIFY row_number() OVER (PARTITION BY k ORDER BY id DESC) = 1) GROUP BY g

-- # an aggregate of the top rows
SELECT sum(v), count(*) FROM (FROM e ORDER BY v DESC, id LIMIT 4)

-- # HAVING over DISTINCT
SELECT k, count(*) FROM (SELECT DISTINCT k, g FROM e) GROUP BY k HAVING count(*) % 2 = 1

-- # PIVOT of rows
PIVOT (SELECT k, g, v FROM e) ON k IN ('a', 'c'), g IN (0, 1) USING sum(v)

-- # PIVOT of groups, with a LIMIT
PIVOT (SELECT k, g, count(*) AS n, sum(v) AS total, sum(x) AS real FROM e GROUP BY k, g) ON g IN (0, 1, NULL) USING max(n), sum(total) AS s
GROUP BY k ORDER BY k LIMIT 3

-- # sorted by a constant
SELECT 2 AS two, id, v FROM e ORDER BY two, id DESC LIMIT 2

-- # a column of NULL over groups
SELECT arg_max(k, real), max(a + 1) FROM (SELECT *, NULL AS a FROM (SELECT k, g, count(*) AS n, sum(v) AS total, sum(x) AS real FROM e GROUP BY k, g))
