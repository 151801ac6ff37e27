-- Queries with aggregates that are refused at plan time.
-- suite: events

-- # a column that is not grouped
SELECT k, v FROM events GROUP BY k
-- error: BIND_ERROR must appear in the GROUP BY

-- # a column that does not exist
SELECT sum(nope) FROM events
-- error: BIND_ERROR nope

-- # a type that the aggregate does not take
SELECT sum(tags) FROM events
-- error: BIND_ERROR sum(VARCHAR[])

-- # a syntax error
SELECT FROM WHERE
-- error: PARSE_ERROR syntax error

-- # not a query
DROP TABLE events
-- error: NOT_SUPPORTED Only a SELECT

-- # an aggregate that is not durable
SELECT reservoir_quantile(v, 0.5) FROM events
-- error: DURABILITY_NOT_SUPPORTED approx_quantile

-- # nor in HAVING
SELECT k FROM events GROUP BY k HAVING reservoir_quantile(v, 0.5) > 0
-- error: DURABILITY_NOT_SUPPORTED reservoir_quantile

-- # nor in a subquery
SELECT k, (SELECT reservoir_quantile(rate, 0.5) FROM rates) FROM events
-- error: DURABILITY_NOT_SUPPORTED reservoir_quantile

-- # nor under a suffix
SELECT reservoir_quantileIf(v, 0.5, v > 0) FROM events
-- error: DURABILITY_NOT_SUPPORTED reservoir_quantile

-- # random() under a checkpoint
SELECT sum(random()) FROM events
-- error: DETERMINISM_NOT_SUPPORTED random

-- # the clock under a checkpoint
SELECT k, ts < current_timestamp FROM events
-- error: DETERMINISM_NOT_SUPPORTED current_timestamp

-- # the clock inside a macro
SELECT k FROM events WHERE ts > ago(INTERVAL 1 DAY)
-- error: DETERMINISM_NOT_SUPPORTED ago

-- # approx_quantile of a time
SELECT approx_quantile(ts, 0.5) FROM events
-- error: ILLEGAL_TYPE_OF_ARGUMENT quantile
