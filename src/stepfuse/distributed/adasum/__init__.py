"""Adaptive summation of the ranks' updates."""

from stepfuse.distributed.adasum.optimizer import AdaSum

__all__ = ["AdaSum"]
