"""`train()` and `eval()`, for optimizers whose rule names its evaluation weights."""

from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor

from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.optim.core.base import FusedOptimizer


class EvaluatingOptimizer(FusedOptimizer):
    """Each group's `"train_mode"` says which weights its parameters hold."""

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        if any(TORCH.table(param) is not None for param in group["params"]):
            raise ValueError(
                f"{type(self).__name__} cannot be combined with a hashed table, whose rows may change owner "
                "while it holds evaluation weights. Give the table another optimizer, such as Adagrad."
            )

    def _before_step(self) -> None:
        if not (all(group["train_mode"] for group in self.param_groups) or self._only_creates_state()):
            raise RuntimeError(
                f"{type(self).__name__} is in evaluation mode, so the gradients are not at its training "
                "weights. Call optimizer.train() before the forward pass, and optimizer.eval() to evaluate."
            )
        super()._before_step()

    def _live_weights_for(
        self, param: Tensor, state: Mapping[str, Any], hypers: Mapping[str, Any]
    ) -> Tensor | None:
        """The weights to train on whose evaluation weights are the parameter's, if the rule can tell."""
        return None

    def eval(self) -> None:
        """Puts the evaluation weights in the parameters. The training weights wait in the state."""
        self._swap.show(evaluation=True)

    def train(self, *, keep: Literal["live", "model"] | None = None) -> None:
        """Puts the training weights back, bit for bit. `keep` is as for `swap_out_average`."""
        self._swap.show(evaluation=False, keep=keep)
