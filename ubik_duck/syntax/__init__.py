"""From SQL text to a tree whose names are bound. It knows nothing of plans."""
