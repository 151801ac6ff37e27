version: 2
sources:
  - name: streams
    tables:
      - name: large_sales
        config:
          meta:
            plugin: ubik
            source: sales/
            query: SELECT region, merchant, amount FROM sales WHERE amount >= 100
            checkpoint: state/large_sales.duckdb
models:
  - name: regions
    columns:
      - name: region
        data_tests: [unique, not_null]
