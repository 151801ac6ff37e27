"""The operators that a query is lowered to. Each is SQL, and knows nothing of the planner's tree."""
