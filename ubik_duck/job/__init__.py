"""A job before it runs: from its spec and its checkpoint to a frozen plan and a migration. Nothing here writes."""
