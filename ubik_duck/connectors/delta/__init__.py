"""A Delta Lake table as a source or a sink.

To write, DuckDB works out the changes, Arrow writes the files, and deltalake commits.
"""
