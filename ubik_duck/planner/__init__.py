"""From SQL text to a graph of operators: parse, rewrite, bind, lower."""
