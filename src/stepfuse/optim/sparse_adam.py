"""torch's SparseAdam."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse import rules
from stepfuse.optim.core.base import FusedOptimizer, own_arguments
from stepfuse.optim.core.ranges import COMMON, EPSILON, RATE, Ranges
from stepfuse.optim.core.step_keywords import StepKeywords


class SparseAdam(FusedOptimizer):
    """Adam on the rows that a sparse gradient names, with `eps` added before the bias correction.

    Arguments and checkpoints are those of `torch.optim.SparseAdam`, plus the step keywords.
    Like torch's, it refuses dense gradients: `Adam(lazy=True)` takes both kinds.

    Example:
        >>> optimizer = SparseAdam(torch.nn.Linear(4, 2).parameters(), lr=1e-2)
    """

    _rule = rules.sparse_adam
    _ranges: ClassVar[Ranges] = {**COMMON, "lr": RATE._replace(ends="(]"), "eps": EPSILON._replace(ends="(]")}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        if not keywords.setdefault("lazy", True):
            raise ValueError("lazy=False cannot apply to SparseAdam, which is lazy by definition. Use Adam.")
        defaults = own_arguments(locals())
        super().__init__(params, defaults, keywords)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        for index, param in enumerate(group["params"]):
            if param.is_sparse:
                raise ValueError(
                    f"SparseAdam requires dense parameter tensors, but parameter {index} is sparse. "
                    "Call to_dense()."
                )
            if param.is_complex():
                raise ValueError(
                    f"SparseAdam does not support complex parameters, such as parameter {index}. "
                    "Use Adam(lazy=True)."
                )

    def _check_gradients(self, params: list[Tensor], grads: list[Tensor | None]) -> None:
        for position, grad in enumerate(grads):
            if grad is not None and not grad.is_sparse:
                raise RuntimeError(
                    f"SparseAdam does not support dense gradients, such as parameter {position}'s. "
                    "Use Adam(lazy=True)."
                )

    def state_dict(self) -> dict[str, Any]:
        """torch's layout, in which this optimizer alone counts steps in an int."""
        saved = super().state_dict()
        states = dict(saved["state"])
        for key in (key for group in saved["param_groups"] for key in group["params"]):
            if states.get(key, {}).get("step") is not None:
                states[key] = {**states[key], "step": int(states[key]["step"])}
        return {**saved, "state": states}
