"""Durable streaming SQL as a DuckDB plugin."""
