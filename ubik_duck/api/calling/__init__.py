"""What a query takes from the DuckDB connection that calls it."""
