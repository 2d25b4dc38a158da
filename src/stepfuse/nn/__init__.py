"""`fuse` for whole models, layers under torch's names, `HashEmbedding`, and `pointwise` for your formulas."""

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

from stepfuse.nn import functional
from stepfuse.nn.custom import pointwise
from stepfuse.nn.embedding import HashEmbedding
from stepfuse.nn.fusion import fuse, unfuse
from stepfuse.nn.head.loss import LinearCrossEntropyLoss
from stepfuse.nn.layers.cross_entropy import CrossEntropyLoss
from stepfuse.nn.layers.elementwise import (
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
from stepfuse.nn.layers.gates import GEGLU, SwiGLU
from stepfuse.nn.layers.norms import RMSNorm
from stepfuse.nn.layers.pairwise import BCEWithLogitsLoss, L1Loss, MSELoss

__all__ = [
    "GEGLU",
    "GELU",
    "SELU",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "CrossEntropyLoss",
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
    "LinearCrossEntropyLoss",
    "LogSigmoid",
    "LogSoftmax",
    "MSELoss",
    "MaxPool2d",
    "Mish",
    "PReLU",
    "RMSNorm",
    "ReLU",
    "SiLU",
    "Softmax",
    "Softshrink",
    "SwiGLU",
    "Unfold",
    "Upsample",
    "functional",
    "fuse",
    "pointwise",
    "unfuse",
]
