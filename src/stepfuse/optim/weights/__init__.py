"""Puts averaged or evaluation weights in the parameters, and the live ones back."""
