"""The step keywords' types, for editors and for tools that build an optimizer from a configuration file."""

# No `from __future__ import annotations`: such tools read these types while the program runs.
import os
from typing import Any, Literal, TypedDict

import torch


class KeywordsBesideLossScale(TypedDict, total=False):
    """For the MindSpore optimizers that have a `loss_scale` argument of their own."""

    max_grad_norm: float | torch.Tensor | None
    max_tensor_norm: float | torch.Tensor | None
    skip_nonfinite: bool
    ema_decay: float | torch.Tensor | None
    ema_warmup: bool
    master_weights: bool
    stochastic_rounding: bool | None
    state_dtype: str | torch.dtype | None
    lazy: bool
    grad_dtype: str | torch.dtype | None
    in_backward: bool
    offload: Literal["cpu", "disk"] | None
    offload_dir: str | os.PathLike[str] | None
    norm_group: Any


class StepKeywords(KeywordsBesideLossScale, total=False):
    """The keywords that every optimizer takes. docs/step-keywords.md describes them."""

    loss_scale: float | torch.Tensor
