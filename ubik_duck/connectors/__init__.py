"""Sources and sinks. They know nothing of SQL or plans."""
