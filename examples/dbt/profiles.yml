shop:
  target: dev
  outputs:
    dev:
      type: duckdb
      path: shop.duckdb
      threads: 2
      plugins:
        - module: ubik_duck.dbt
          alias: ubik
