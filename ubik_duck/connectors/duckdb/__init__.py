"""DuckDB tables, as sources and as sinks."""
