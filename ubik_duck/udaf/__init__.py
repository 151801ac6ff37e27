"""Aggregates whose states merge, and the suffixes that compose them. Nothing here knows of streams."""
