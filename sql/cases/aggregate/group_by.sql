-- GROUP BY and aggregates with no window.
-- suite: events

-- # keys, aggregates and names are DuckDB's
SELECT k, count(*), sum(v), avg(v), min(x), max(ts), sum(v) / count(v) + 1 FROM events GROUP BY k

-- # results come by key
SELECT k, u, count(*) AS n FROM events GROUP BY k, u
-- same as:
SELECT k, u, count(*) AS n FROM events GROUP BY k, u ORDER BY k, u

-- # no GROUP BY
SELECT count(*), sum(DISTINCT v), list(k), first(v), last(v), any_value(v) FROM events

-- # no GROUP BY and no rows
SELECT count(*), sum(v), list(k), median(x), count(DISTINCT k) FROM events WHERE v > 1000

-- # no rows and no groups
SELECT k, count(*) FROM events WHERE v > 1000 GROUP BY k

-- # ordinals, aliases and expressions
SELECT upper(k) AS big, u % 2, count(*) AS n, n * 2 AS twice FROM events GROUP BY big, 2

-- # GROUP BY ALL
SELECT k, 'fixed' AS c, u > 3 AS high, sum(v) AS s FROM events GROUP BY ALL

-- # an expression over a key, and a key that is not selected
SELECT length(k) + 1 AS len, concat(k, '!') AS loud, max(v) AS top FROM events GROUP BY k, k || 'x'

-- # a column wins over an alias in GROUP BY and WHERE
SELECT u % 2 AS u, count(*) AS n, min(id) AS lead FROM events WHERE u > 1 GROUP BY u

-- # an alias in WHERE
SELECT u + 1 AS next, count(*) AS n FROM events WHERE next > 4 GROUP BY next

-- # HAVING on an alias and on a new aggregate
SELECT u, sum(v) AS total FROM events GROUP BY u HAVING count(*) > 4 AND total IS NOT NULL

-- # HAVING on an alias that is also a column
SELECT u, max(id) AS id FROM events GROUP BY u HAVING id > 3

-- # names in another letter case, and qualified
SELECT E.K, SUM(e.V) AS s, Geo.City AS city FROM Events AS e GROUP BY k, Geo.City

-- # fields of a grouped struct
SELECT geo.zip, geo.city, count(*) AS n FROM events GROUP BY geo

-- # a list as a key
SELECT tags, count(*) AS n FROM events GROUP BY tags

-- # FILTER, DISTINCT and ORDER BY in a call
SELECT k, count(*) FILTER (WHERE v > 30) AS a, count(DISTINCT u) AS b, list(v ORDER BY x DESC, id) AS c,
       string_agg(DISTINCT geo.city, '/' ORDER BY geo.city) AS d, first(v ORDER BY x) AS e,
       last(id ORDER BY v DESC NULLS FIRST, id) AS f, sum(DISTINCT u) FILTER (WHERE x > 0) AS g, any_value(v ORDER BY x) AS h
FROM events GROUP BY k

-- # quantiles in every spelling
SELECT k, quantile(v, [0.1, 0.9]) AS a, quantile_cont(x, 0.3) AS b, median(ts) AS c, quantile_disc(geo.city, 0.5) AS d,
       percentile_cont(0.25) WITHIN GROUP (ORDER BY v) AS e, percentile_disc(0.25) WITHIN GROUP (ORDER BY v DESC) AS f
FROM events GROUP BY k

-- # the n best, and means of times
SELECT k, max(v, 3) AS a, min(x, 2) AS b, arg_max(id, x, 2) AS c, avg(ts) AS d, avg(to_seconds(u)) AS e FROM events GROUP BY k

-- # exact types
SELECT k, sum(x::DECIMAL(9, 2)) AS a, avg(x::DECIMAL(9, 2)) AS b, sum(v > 5) AS c, sum(id::HUGEINT << 70) AS d,
       max(k::ENUM('c', 'b', 'a')) AS e, min(md5(id::VARCHAR)::UUID) AS f, histogram(u) AS g
FROM events GROUP BY k

-- # macros that hide an aggregate
SELECT k, geomean(u), wavg(x, u), json_group_array(u) FROM events GROUP BY k

-- # lambdas and method calls
SELECT k, list_transform(list(u), lambda k: k + 1) AS a, sum(list_sum(list_transform(tags, lambda u: length(u)))) AS b,
       v.max() AS c, k.upper() AS d
FROM events GROUP BY k

-- # COLUMNS
SELECT k, max(COLUMNS('^[uv]$')) FROM events GROUP BY k

-- # ROLLUP
SELECT k, u, grouping(k, u) AS level, sum(v) AS s, first(id) AS lead, median(x) AS m FROM events GROUP BY ROLLUP (k, u)

-- # CUBE
SELECT k, geo.city, grouping(k) AS a, grouping(geo.city) AS b, count(DISTINCT u) AS n FROM events GROUP BY CUBE (k, geo.city)

-- # GROUPING SETS with no rows
SELECT k, count(*) AS n FROM events WHERE v > 1000 GROUP BY GROUPING SETS ((k), ())

-- # SELECT DISTINCT
SELECT DISTINCT k, u % 3 AS r FROM events

-- # ORDER BY and LIMIT over groups
SELECT u, sum(v) AS s FROM events GROUP BY u ORDER BY count(*) DESC, s LIMIT 3 OFFSET 1

-- # a share of the total
SELECT u, sum(id) / sum(sum(id)) OVER () AS share FROM events GROUP BY u

-- # an aggregate of aggregates
SELECT avg(n) AS mean, list(u) AS users FROM (SELECT u, count(*) AS n FROM events GROUP BY u ORDER BY u)

-- # UNNEST of a result
SELECT k, unnest(quantile(id, [0.2, 0.8])) AS q FROM events GROUP BY k

-- # a subquery on a key
SELECT k, (SELECT max(label) FROM names WHERE names.k = events.k) AS label, count(*) AS n FROM events GROUP BY k

-- # UNNEST keeps its name
SELECT k, unnest(list(u)), k.upper() FROM events GROUP BY k

-- # DISTINCT elements
SELECT DISTINCT unnest(tags) FROM events

-- # a collation in a comparison
SELECT count(*) FILTER (k COLLATE nocase = 'A') AS n FROM events WHERE geo.city COLLATE nocase = 'OSLO'

-- # a lambda's parameter is not the key of the same name
SELECT u % 2 AS odd, list_transform([sum(v)], lambda u: u % 2) AS odd_sum FROM events GROUP BY odd
