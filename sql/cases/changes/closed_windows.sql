-- Results that change as windows close.
-- suite: closed windows

-- # the top windows
FROM (SELECT {minute} AS w, k, count(*) AS n, sum(v) AS s FROM e GROUP BY ALL) ORDER BY s DESC, w, k LIMIT 3

-- # groups of windows
SELECT k, max(n), sum(s) FROM (SELECT {minute} AS w, k, count(*) AS n, sum(v) AS s FROM e GROUP BY ALL) GROUP BY k

-- # the best window of each key
SELECT k, arg_max(w, s * 1000 - minute(w)) FROM (SELECT {minute} AS w, k, count(*) AS n, sum(v) AS s FROM e GROUP BY ALL) GROUP BY k

-- # each window against its key's mean
SELECT w, k, n - avg(n) OVER (PARTITION BY k) FROM (SELECT {minute} AS w, k, count(*) AS n, sum(v) AS s FROM e GROUP BY ALL)

-- # groups of ranked windows
SELECT w, count(*) FROM (FROM (SELECT {minute} AS w, k, count(*) AS n, sum(v) AS s FROM e GROUP BY ALL)
QUALIFY rank() OVER (PARTITION BY k ORDER BY s) = 1) GROUP BY w
