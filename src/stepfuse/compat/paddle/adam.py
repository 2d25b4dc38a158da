"""Paddle's Adam and AdamW."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from typing_extensions import Unpack

from stepfuse.compat.base import Named
from stepfuse.compat.paddle.arguments import Callback, required_name, settings
from stepfuse.compat.paddle.base import Optimizer, Trait
from stepfuse.compat.paddle.clip import ClipGradBase
from stepfuse.compat.paddle.scheduler import LRScheduler
from stepfuse.optim.core.step_keywords import StepKeywords
from stepfuse.rules import paddle


class _AdamFamily(Optimizer):
    _rule = paddle.adam
    _decoupled: bool

    def _trait(self, member: Named) -> Trait:
        return Trait(float32_state=member.param.dtype in (torch.float16, torch.bfloat16))

    def _hypers(self, group: Mapping[str, Any]) -> dict[str, Any]:
        betas = group["beta1"], group["beta2"]
        tensors = isinstance(betas[0], torch.Tensor), isinstance(betas[1], torch.Tensor)
        derived = {"betas": betas, "tensor_betas": tensors, "decoupled": self._decoupled}
        return {**super()._hypers(group), **derived}


class Adam(_AdamFamily):
    """`paddle.optimizer.Adam`: `w -= lr * m / (1 - b1**t) / (sqrt(v / (1 - b2**t)) + epsilon)`.

    The moments average the clipped gradient plus `weight_decay * w`. The arguments are as in `AdamW`;
    `use_multi_tensor` changes nothing, since every step is one.

    Example:
        >>> import torch
        >>> optimizer = Adam(0.01, parameters=torch.nn.Linear(4, 2).parameters())
    """

    _decoupled = False

    def __init__(
        self,
        learning_rate: float | LRScheduler = 1e-3,
        beta1: float | torch.Tensor = 0.9,
        beta2: float | torch.Tensor = 0.999,
        epsilon: float | torch.Tensor = 1e-8,
        parameters: Any = None,
        weight_decay: float | None = None,
        grad_clip: ClipGradBase | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        use_multi_tensor: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        defaults = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, "weight_decay": weight_decay}
        if lazy_mode:
            keywords["lazy"] = True
        super().__init__(
            learning_rate, parameters, grad_clip, multi_precision, {**defaults, "amsgrad": amsgrad}, keywords
        )


class AdamW(_AdamFamily):
    """`paddle.optimizer.AdamW`: `w *= 1 - lr * weight_decay`, then Adam's update.

    Args:
        learning_rate: A float or a scheduler. A group's `learning_rate` multiplies it.
        beta1, beta2: Floats, or tensors that are read at every step. As in Paddle, the power of a tensor
            starts at 0.9 or 0.999 whatever the tensor holds.
        parameters: Parameters, `(name, parameter)` pairs, or groups.
        weight_decay: A number, or a tensor that is read once.
        use_lowprecision_moment: Keep a 16-bit parameter's moments in 16 bits, unless it has a master.
        lr_ratio: Gives a parameter's factor on the rate. It is called once for each.
        apply_decay_param_fun: Says whether the parameter of a name decays. It is called once for each.
        lazy_mode: Update only the rows that a sparse gradient lists.
        multi_precision: Give 16-bit parameters float32 masters.
        name: Accepted and unused.
        **keywords: The step keywords.

    Example:
        >>> import torch
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = AdamW(0.5, parameters=[("weight", weight)], weight_decay=0.5)
        >>> _ = optimizer.minimize(weight.sum())
        >>> [round(value, 4) for value in weight.tolist()]
        [0.25, 0.25]
    """

    _decoupled = True
    _persistent = (*Optimizer._persistent, "_lr_ratio", "_decays", "_low_precision_moments")

    def __init__(
        self,
        learning_rate: float | LRScheduler = 1e-3,
        beta1: float | torch.Tensor = 0.9,
        beta2: float | torch.Tensor = 0.999,
        epsilon: float | torch.Tensor = 1e-8,
        parameters: Any = None,
        weight_decay: float | torch.Tensor = 0.01,
        use_lowprecision_moment: bool = False,
        lr_ratio: Callable[[torch.Tensor], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: ClipGradBase | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        if weight_decay is None:
            raise TypeError("weight_decay=None is not a number or a tensor. Give 0.0 for no decay.")
        self._lr_ratio = None if lr_ratio is None else Callback("lr_ratio", lr_ratio)
        decays = apply_decay_param_fun
        self._decays = None if decays is None else Callback("apply_decay_param_fun", decays)
        self._low_precision_moments = use_lowprecision_moment
        defaults = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, "weight_decay": weight_decay}
        if lazy_mode:
            keywords["lazy"] = True
        super().__init__(
            learning_rate, parameters, grad_clip, multi_precision, {**defaults, "amsgrad": amsgrad}, keywords
        )

    def _trait(self, member: Named) -> Trait:
        trait = Trait() if self._low_precision_moments else super()._trait(member)
        if self._lr_ratio is not None:
            ratio = settings({"lr_ratio": self._lr_ratio(member.param)})["lr_ratio"]
            trait = trait._replace(lr_ratio=float(ratio))
        if self._decays is not None:
            name = required_name(member.name, "apply_decay_param_fun")
            trait = trait._replace(exempt=not self._decays(name))
        return trait
