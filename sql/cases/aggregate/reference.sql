-- The reference examples, letter for letter.
-- suite: command
-- source: file://sales.ndjson
-- input:
-- {"region": "EU", "merchant": "acme", "amount": 250}
-- {"region": "EU", "merchant": "globex", "amount": 42}
-- {"region": "EU", "merchant": "acme", "amount": 980}
-- {"region": "US", "merchant": "initech", "amount": 110}
-- {"region": "US", "merchant": "initech", "amount": 7}
-- {"region": "US", "merchant": "hooli", "amount": 300}

-- # counts, sums and extremes
SELECT region, count(*) AS n, sum(amount) AS total, avg(amount) AS mean, min(amount) AS lo, max(amount) AS hi FROM sales GROUP BY region
-- result:
-- {"region":"EU","n":3,"total":1272,"mean":424.0,"lo":42,"hi":980}
-- {"region":"US","n":3,"total":417,"mean":139.0,"lo":7,"hi":300}

-- # aggregates that go by order
SELECT region, string_agg(merchant, ',') AS names, array_agg(amount) AS amounts, arg_max(merchant, amount) AS top_merchant,
arg_min(merchant, amount) AS low_merchant FROM sales GROUP BY region
-- result:
-- {"region":"EU","names":"acme,globex,acme","amounts":[250,42,980],"top_merchant":"acme","low_merchant":"globex"}
-- {"region":"US","names":"initech,initech,hooli","amounts":[110,7,300],"top_merchant":"hooli","low_merchant":"initech"}

-- # quantiles and distinct counts
SELECT region, median(amount) AS med, quantile(amount, 0.9) AS p90, approx_count_distinct(merchant) AS merchants,
approx_quantile(amount, 0.9) AS approx_p90 FROM sales GROUP BY region
-- result:
-- {"region":"EU","med":250.0,"p90":980,"merchants":2,"approx_p90":980}
-- {"region":"US","med":110.0,"p90":300,"merchants":2,"approx_p90":300}

-- # an aggregate that is not durable
SELECT region, reservoir_quantile(amount, 0.5) AS p FROM sales GROUP BY region
-- error: DURABILITY_NOT_SUPPORTED

-- # an order-dependent aggregate over HOP
SELECT string_agg(merchant, ',') FROM sales GROUP BY HOP(epoch_ms(amount), INTERVAL 1 SECOND, INTERVAL 2 SECOND)
-- error: NOT_SUPPORTED
