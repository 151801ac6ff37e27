"""File and message formats: from bytes to records, and from records to typed rows."""
