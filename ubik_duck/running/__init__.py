"""What happens to one chunk: it is decoded, timed and aggregated, on a thread or on Ray."""
