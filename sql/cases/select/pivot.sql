-- PIVOT and UNPIVOT.
-- suite: flushed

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
