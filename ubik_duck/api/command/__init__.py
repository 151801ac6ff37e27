"""The `ubik` command."""
