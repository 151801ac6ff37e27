"""Files and folders, as a source and as sinks."""
