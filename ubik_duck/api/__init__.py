"""The ways in: streams, the plugin, the command, notebooks and one-off queries."""
