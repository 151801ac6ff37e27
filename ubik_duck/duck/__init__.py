"""DuckDB itself: connections, types, quoting, and rows on their way in and out."""
