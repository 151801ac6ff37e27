"""From a query to its logical plan (`bind`), and from that to a graph of operators (`planner`)."""
