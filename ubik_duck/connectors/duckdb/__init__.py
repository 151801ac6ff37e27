"""A DuckDB table as a sink."""
