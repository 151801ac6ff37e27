"""The checkpoint: one DuckDB file with a job, its progress, its state and its undelivered results."""
