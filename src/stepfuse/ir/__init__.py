"""The expression graph that every stage works on: nodes, extents, dtypes, and the interpreter."""
