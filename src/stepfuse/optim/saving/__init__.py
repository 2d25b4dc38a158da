"""Checkpoints of optimizer state."""
