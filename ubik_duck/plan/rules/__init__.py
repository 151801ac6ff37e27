"""One module for each kind of node: how it is built from a block, with its properties, and how it is lowered."""
