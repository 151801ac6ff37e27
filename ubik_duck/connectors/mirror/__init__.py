"""What the sinks share that keep a table equal to the result: DuckDB, PostgreSQL and Delta Lake."""
