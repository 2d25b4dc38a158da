"""Runs programs on arrays: launches, batches, library calls and offload. It knows no rule and no state."""
