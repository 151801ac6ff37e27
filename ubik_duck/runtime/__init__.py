"""A job while it runs: its types, clocks, workers, batches and deliveries."""
