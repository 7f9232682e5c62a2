"""Running wide, row-wise stretches of a graph one chunk of rows at a time."""
