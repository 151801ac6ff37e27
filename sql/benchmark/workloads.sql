-- The benchmark's queries, in the form of sql/cases. "same as" is DuckDB's one-shot query.

-- # tumble
SELECT TUMBLE(ts, INTERVAL 1 MINUTE) AS w, merchant, count(*) AS n, sum(amount) AS total, avg(amount) AS mean, min(amount) AS lo, max(amount) AS hi
FROM orders GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE), merchant
-- same as:
SELECT time_bucket(INTERVAL 1 MINUTE, ts) AS w, merchant, count(*) AS n, sum(amount) AS total, avg(amount) AS mean, min(amount) AS lo, max(amount) AS hi
FROM orders GROUP BY ALL

-- # plain
SELECT region, count(*) AS n, sum(amount) AS total FROM orders GROUP BY region

-- # wide
SELECT user_id, count(*) AS n, sum(amount) AS total FROM orders GROUP BY user_id

-- # hop
SELECT HOP(ts, INTERVAL 1 MINUTE, INTERVAL 10 MINUTE) AS w, merchant, count(*) AS n, sum(amount) AS total
FROM orders GROUP BY HOP(ts, INTERVAL 1 MINUTE, INTERVAL 10 MINUTE), merchant
-- same as:
SELECT pane - to_minutes(i) AS w, merchant, sum(n) AS n, sum(total) AS total
FROM (SELECT time_bucket(INTERVAL 1 MINUTE, ts) AS pane, merchant, count(*) AS n, sum(amount) AS total FROM orders GROUP BY ALL), range(10) r(i)
GROUP BY ALL

-- # sketch
SELECT TUMBLE(ts, INTERVAL 10 MINUTE) AS w, merchant, approx_count_distinct(user_id) AS users, approx_quantile(latency_ms, 0.99) AS p99
FROM orders GROUP BY TUMBLE(ts, INTERVAL 10 MINUTE), merchant
-- same as:
SELECT time_bucket(INTERVAL 10 MINUTE, ts) AS w, merchant, count(DISTINCT user_id) AS users, quantile(latency_ms, 0.99) AS p99
FROM orders GROUP BY ALL

-- # ordered
SELECT TUMBLE(ts, INTERVAL 1 MINUTE) AS w, merchant, first(amount) AS opening, last(amount) AS closing, arg_max(order_id, amount) AS biggest, median(amount) AS middle
FROM orders GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE), merchant
-- same as:
SELECT time_bucket(INTERVAL 1 MINUTE, ts) AS w, merchant, arg_min(amount, order_id) AS opening, arg_max(amount, order_id) AS closing,
       arg_max(order_id, amount * 1e11 - order_id) AS biggest, median(amount) AS middle
FROM orders GROUP BY ALL

-- # session
SELECT user_id, window_start AS w, count(*) AS n FROM orders GROUP BY user_id, SESSION(ts, INTERVAL 5 MINUTE)
-- same as:
SELECT user_id, min(ts) AS w, count(*) AS n
FROM (SELECT user_id, ts, count(fresh) OVER (PARTITION BY user_id ORDER BY ts) AS session
      FROM (SELECT user_id, ts, CASE WHEN ts - lag(ts) OVER (PARTITION BY user_id ORDER BY ts) > INTERVAL 5 MINUTE THEN 1 END AS fresh FROM orders))
GROUP BY user_id, session

-- # sum
SELECT merchant, sum(amount) AS total FROM orders GROUP BY merchant

-- # sumIf
SELECT merchant, sumIf(amount, amount > 100) AS total FROM orders GROUP BY merchant
-- same as:
SELECT merchant, sum(amount) FILTER (WHERE amount > 100) AS total FROM orders GROUP BY merchant

-- # top ten
SELECT user_id, sum(amount) AS total FROM orders GROUP BY user_id ORDER BY total DESC LIMIT 10

-- # keep-last
SELECT user_id, epoch_ms(ts) AS latest FROM orders QUALIFY row_number() OVER (PARTITION BY user_id ORDER BY ts DESC) = 1

-- # sum of totals
SELECT sum(total) AS total FROM (SELECT sum(amount) AS total FROM orders GROUP BY user_id)

-- # max of totals
SELECT max(total) AS total FROM (SELECT sum(amount) AS total FROM orders GROUP BY user_id)

-- # running sum
SELECT order_id, sum(amount) OVER (PARTITION BY user_id ORDER BY ts) AS total FROM orders

-- # lag
SELECT order_id, lag(amount, 1, 0) OVER (PARTITION BY merchant ORDER BY ts) AS before FROM orders
-- same as:
SELECT order_id, lag(amount, 1, 0) OVER (PARTITION BY merchant ORDER BY ts, order_id) AS before FROM orders

-- # 5-minute frame
SELECT order_id, count(*) OVER (PARTITION BY merchant ORDER BY ts RANGE INTERVAL 5 MINUTE PRECEDING) AS n FROM orders
