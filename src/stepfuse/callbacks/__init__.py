"""Callbacks that make a trainer evaluate and save the weights that the optimizer means it to.

`stepfuse.callbacks.transformers` and `stepfuse.callbacks.lightning` each import their own trainer.
"""
