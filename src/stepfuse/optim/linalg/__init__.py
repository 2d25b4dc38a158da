"""What the optimizers that work on whole matrices need: library calls, and the choice of matrices."""
