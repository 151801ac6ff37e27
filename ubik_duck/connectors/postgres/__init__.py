"""A PostgreSQL table as a sink, and in `source/` as a source."""
