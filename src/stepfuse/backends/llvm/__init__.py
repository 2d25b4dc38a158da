"""The CPU back end: renders LLVM text with explicit vectors, compiles it, and runs it on threads."""
