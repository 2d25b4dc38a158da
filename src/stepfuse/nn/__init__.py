"""Layers and losses under torch's names, `HashEmbedding`, and `pointwise` for your own formulas."""

from stepfuse.bridge.extras import require_torch

require_torch("stepfuse.nn")

from torch.nn import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AvgPool2d,
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    Dropout,
    Embedding,
    Fold,
    GroupNorm,
    Identity,
    LayerNorm,
    Linear,
    LogSoftmax,
    MaxPool2d,
    PReLU,
    Softmax,
    Unfold,
    Upsample,
)

from stepfuse.nn.activations import (
    GELU,
    SELU,
    Hardshrink,
    Hardsigmoid,
    Hardswish,
    LogSigmoid,
    Mish,
    ReLU,
    SiLU,
    Softshrink,
)
from stepfuse.nn.custom import pointwise
from stepfuse.nn.embedding import HashEmbedding
from stepfuse.nn.losses import BCEWithLogitsLoss, L1Loss, MSELoss

__all__ = [
    "GELU",
    "SELU",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Dropout",
    "Embedding",
    "Fold",
    "GroupNorm",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "HashEmbedding",
    "Identity",
    "L1Loss",
    "LayerNorm",
    "Linear",
    "LogSigmoid",
    "LogSoftmax",
    "MSELoss",
    "MaxPool2d",
    "Mish",
    "PReLU",
    "ReLU",
    "SiLU",
    "Softmax",
    "Softshrink",
    "Unfold",
    "Upsample",
    "pointwise",
]
