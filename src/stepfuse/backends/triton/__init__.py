"""The GPU back end: renders a program as Triton source, compiles it, and launches it over a work table."""
