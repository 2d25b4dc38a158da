"""CAME."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse import rules
from stepfuse.optim.core.base import own_arguments
from stepfuse.optim.core.published import PublishedOptimizer
from stepfuse.optim.core.ranges import COMMON, EPSILON, Range, Ranges
from stepfuse.optim.core.step_keywords import StepKeywords
from stepfuse.optim.linalg.matrices import MatrixOptimizer
from stepfuse.step.request import Group


class CAME(MatrixOptimizer, PublishedOptimizer):
    """CAME (Luo et al., 2023): Adafactor's momentum, divided by how far the updates stray from it.

    Both divisors of a matrix are kept as a row and a column. Arguments are those of came-pytorch 0.1.3,
    plus the step keywords, and its checkpoints load. As there, `lr` must be given, and 16-bit parameters have
    float32 state.

    Args:
        eps: Added to the squared gradient, and to the squared difference between update and momentum.
        clip_threshold: The largest root mean square of a tensor's update, before momentum.
        betas: For the momentum, and for the averages of those two squares.

    Example:
        >>> optimizer = CAME(torch.nn.Linear(4, 2).parameters(), lr=2e-4)
    """

    _rule = rules.came
    _ranges: ClassVar[Ranges] = {
        **COMMON,
        "eps": [EPSILON, EPSILON],
        "clip_threshold": Range(ends="(]"),
        "betas": [Range(0, 1, complaint=f"Invalid beta parameter at index {index}") for index in range(3)],
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        defaults = own_arguments(locals())
        super().__init__(params, defaults, keywords)

    def _is_matrix(self, group: dict[str, Any], param: Tensor) -> bool:
        return param.ndim > 1

    def _groups(self) -> list[Group]:
        groups = []
        for group in super()._groups():
            is_plain = group.storage.state_dtype is None and not group.differentiable
            widened = group.storage._replace(state_dtype="float32") if is_plain else group.storage
            for is_narrow, part in group.parts([param.element_size() == 2 for param in group.params]).items():
                groups.append(part._replace(storage=widened) if is_narrow else part)
        return groups

    def _adapted_state(
        self, group: Mapping[str, Any], param: Tensor, state: dict[str, Any]
    ) -> dict[str, Any]:
        if state.pop("RMS", None) is None:  # the package computes it, and never reads it
            return state
        axes = {"_row": -1, "_col": -2}
        return {k: v.unsqueeze(axes[k[-4:]]) if k[-4:] in axes else v for k, v in state.items()}
