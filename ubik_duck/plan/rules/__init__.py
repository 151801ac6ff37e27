"""The kinds of node: how each is built from a block, with its properties, and how it is lowered."""
