"""From bytes to typed rows: cutting text into records, inferring types, and converting without loss."""
