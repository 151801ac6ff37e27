-- What the command prints for a few rows.
-- suite: command

-- # a quantile's own descending order
-- input:
-- {"v":1}
-- {"v":2}
-- {"v":3}
-- {"v":4}
-- {"v":5}
-- {"v":6}
-- {"v":7}
-- {"v":8}
SELECT quantile_disc(v, 0.25 ORDER BY v DESC) AS q FROM e
-- result:
-- {"q":7}

-- # DISTINCT ON with COLUMNS
-- input:
-- {"id":1,"k1":"a","v":1}
-- {"id":2,"k1":"a","v":2}
-- {"id":3,"k1":"b","v":4}
SELECT DISTINCT ON (COLUMNS('[0-9]')) * FROM e ORDER BY k1, id
-- result:
-- {"id":1,"k1":"a","v":1}
-- {"id":3,"k1":"b","v":4}

-- # grouping() with no argument
-- input:
-- {"id":1,"k1":"a","v":1}
-- {"id":2,"k1":"a","v":2}
-- {"id":3,"k1":"b","v":4}
SELECT grouping() AS g, k1, count(*) AS n FROM e GROUP BY ROLLUP (k1) ORDER BY 1, 2
-- result:
-- {"g":0,"k1":"a","n":2}
-- {"g":0,"k1":"b","n":1}
-- {"g":1,"k1":null,"n":3}

-- # in QUALIFY a column wins over an alias
-- input:
-- {"k":"a","n":2}
-- {"k":"a","n":1}
-- {"k":"a","n":1}
SELECT k, row_number() OVER (PARTITION BY k) AS n FROM e QUALIFY n = 1
-- result:
-- {"k":"a","n":2}
-- {"k":"a","n":3}

-- # JSON paths keep their case
-- options: {"schema": "j JSON"}
-- input:
-- {"j":{"A":1,"a":100}}
SELECT sum(j.A::INT) AS x, sum(j.a::INT) AS y FROM e
-- result:
-- {"x":1,"y":100}

-- # a field named NULL
-- input:
-- {"o":{"NULL":1,"b":2}}
SELECT o FROM e
-- result:
-- {"o":{"NULL":1,"b":2}}

-- # an aggregate in a correlated subquery
-- input:
-- {"id":1,"k1":"a","v":1}
-- {"id":2,"k1":"a","v":2}
-- {"id":3,"k1":"b","v":4}
SELECT k1, (SELECT sum(v)) AS s FROM e GROUP BY k1 ORDER BY k1
-- result:
-- {"k1":"a","s":3}
-- {"k1":"b","s":4}

-- # a sum of 200 terms
-- input:
-- {"v":1}
-- {"v":2}
-- {"v":3}
-- {"v":4}
-- {"v":5}
-- {"v":6}
-- {"v":7}
-- {"v":8}
SELECT sum(v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v
+ v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v +
v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v
+ v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v +
v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v + v
+ v + v + v + v + v + v + v + v + v + v + v + v + v + v + v) AS s FROM e
-- result:
-- {"s":7200}

-- # an unknown clause is refused, not dropped
-- input:
-- {"id":1,"k1":"a","v":1}
-- {"id":2,"k1":"a","v":2}
-- {"id":3,"k1":"b","v":4}
SELECT avg(v) EXPORT_STATE AS s FROM e
-- error: NOT_SUPPORTED EXPORT_STATE
