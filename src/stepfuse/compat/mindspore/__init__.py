"""MindSpore's optimizers and schedules, with its signatures and results, for torch parameters."""

from stepfuse.compat.mindspore.adam import Adam, AdamOffload, LazyAdam
from stepfuse.compat.mindspore.adasum import AdaSumByDeltaWeightWrapCell, AdaSumByGradWrapCell
from stepfuse.compat.mindspore.optimizers import ASGD, AdaMax, AdamWeightDecay, Momentum
from stepfuse.compat.mindspore.schedules import (
    CosineDecayLR,
    ExponentialDecayLR,
    InverseDecayLR,
    LearningRateSchedule,
    NaturalExpDecayLR,
    PolynomialDecayLR,
    WarmUpLR,
)

__all__ = [
    "ASGD",
    "AdaMax",
    "AdaSumByDeltaWeightWrapCell",
    "AdaSumByGradWrapCell",
    "Adam",
    "AdamOffload",
    "AdamWeightDecay",
    "CosineDecayLR",
    "ExponentialDecayLR",
    "InverseDecayLR",
    "LazyAdam",
    "LearningRateSchedule",
    "Momentum",
    "NaturalExpDecayLR",
    "PolynomialDecayLR",
    "WarmUpLR",
]
