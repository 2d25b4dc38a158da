"""The rule language: an expression graph, tracing, rewrites and staging into passes."""
