-- A source or another model is an input that changes.
FROM ubik_stream(
    $$SELECT merchant, sum(amount)::BIGINT AS total FROM {{ source('streams', 'large_sales') }}
      GROUP BY merchant ORDER BY total DESC, merchant LIMIT 3$$,
    checkpoint := 'state/top_merchants.duckdb'
)
