"""A Delta Lake table as a source or a sink. To write, DuckDB finds the changes, Arrow makes files, and deltalake commits."""
