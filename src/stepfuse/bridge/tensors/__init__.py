"""The adapter for torch tensors. No other part of the bridge, and nothing below it, imports torch."""
