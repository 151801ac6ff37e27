-- Each run reads only the lines that are new.
FROM ubik_stream(
    'SELECT region, count(*) AS sales, sum(amount)::BIGINT AS total FROM sales GROUP BY region',
    'sales/', checkpoint := 'state/regions.duckdb'
)
