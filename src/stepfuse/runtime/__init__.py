"""Checks buffers, keeps work tables between steps, and runs a step's phases through an array adapter."""
