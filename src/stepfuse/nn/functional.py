"""The compiled layers and losses, as functions with torch's signatures."""

from stepfuse.nn.head.loss import linear_cross_entropy
from stepfuse.nn.layers.cross_entropy import cross_entropy
from stepfuse.nn.layers.dropout import dropout
from stepfuse.nn.layers.elementwise import (
    gelu,
    hardshrink,
    hardsigmoid,
    hardswish,
    logsigmoid,
    mish,
    relu,
    selu,
    silu,
    softshrink,
)
from stepfuse.nn.layers.gates import geglu, reglu, swiglu
from stepfuse.nn.layers.norms import layer_norm, log_softmax, rms_norm, softmax
from stepfuse.nn.layers.pairwise import binary_cross_entropy_with_logits, l1_loss, mse_loss

__all__ = [
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "dropout",
    "geglu",
    "gelu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "l1_loss",
    "layer_norm",
    "linear_cross_entropy",
    "log_softmax",
    "logsigmoid",
    "mish",
    "mse_loss",
    "reglu",
    "relu",
    "rms_norm",
    "selu",
    "silu",
    "softmax",
    "softshrink",
    "swiglu",
]
