"""Paddle's optimizers, clips and schedulers, with its signatures and results, for torch parameters."""

from stepfuse.compat.paddle import lr
from stepfuse.compat.paddle.clip import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from stepfuse.compat.paddle.lr import (
    CosineAnnealingDecay,
    ExponentialDecay,
    InverseTimeDecay,
    LinearWarmup,
    LRScheduler,
    MultiStepDecay,
    NaturalExpDecay,
    NoamDecay,
    PiecewiseDecay,
    PolynomialDecay,
    StepDecay,
)
from stepfuse.compat.paddle.optimizers import Adam, AdamW, LarsMomentum, Momentum

__all__ = [
    "Adam",
    "AdamW",
    "ClipGradByGlobalNorm",
    "ClipGradByNorm",
    "ClipGradByValue",
    "CosineAnnealingDecay",
    "ExponentialDecay",
    "InverseTimeDecay",
    "LRScheduler",
    "LarsMomentum",
    "LinearWarmup",
    "Momentum",
    "MultiStepDecay",
    "NaturalExpDecay",
    "NoamDecay",
    "PiecewiseDecay",
    "PolynomialDecay",
    "StepDecay",
    "lr",
]
