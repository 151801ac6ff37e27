"""The operators that a query is lowered to, one to a file. Each is SQL, and knows nothing of the planner's tree."""
