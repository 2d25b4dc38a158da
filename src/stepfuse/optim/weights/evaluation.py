"""`train()` and `eval()`, for optimizers whose rule names its evaluation weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stepfuse.bridge.tensors import private, shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.ir.dtypes import integer_dtype
from stepfuse.lang.state import EVALUATION_CHECKSUM, TRAINING_WEIGHTS
from stepfuse.optim.core.base import FusedOptimizer
from stepfuse.optim.weights import averaging
from stepfuse.step.evaluation import evaluation_weights
from stepfuse.step.request import TracedGroup


def _checksum(tensor: Tensor) -> Tensor:
    """The sum of a tensor's bits, which is the same however it is sharded."""
    buffer = TORCH.describe(tensor.detach(), "A parameter", write=False)
    total = TORCH.reinterpret(buffer.array, integer_dtype(buffer.dtype)).sum(dtype=torch.int64)
    groups = tuple(group for group, _ in buffer.shard.cuts) if buffer.shard else ()
    return shards.all_reduce(total, "sum", groups).cpu()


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
        super()._before_step()
        is_training = all(group["train_mode"] for group in self.param_groups)
        if not (is_training or (not self.state and private.in_checkpoint_helper())):
            raise RuntimeError(
                f"{type(self).__name__} is in evaluation mode, so the gradients are not at its training "
                "weights. Call optimizer.train() before the forward pass, and optimizer.eval() to evaluate."
            )

    @contextlib.contextmanager
    def _entering(self, training: bool) -> Iterator[list[tuple[int, TracedGroup, Tensor]]]:
        """Gives the parameters that are in the other mode, with their positions and groups."""
        if self._averaging:
            raise RuntimeError("The mode cannot change inside `with optimizer.averaged():`. Change it first.")
        with self._updater.turn:
            modes = [bool(group["train_mode"]) for group in self.param_groups for _ in group["params"]]
            members = [(at, *member) for at, member in enumerate(self._members()) if modes[at] != training]
            for group in self.param_groups:  # if this is interrupted, no step may follow
                group["train_mode"] = False
            with averaging.replacing([param for _, _, param in members]):
                yield members
            for group in (*self.param_groups, self.defaults):
                group["train_mode"] = training

    @private.untraced
    def eval(self) -> None:
        """Puts the evaluation weights in the parameters. The training weights wait in the state."""
        if not any(group["train_mode"] for group in self.param_groups):
            return
        with self._entering(training=False) as members:
            for position, traced, param in members:
                state, offload = self.state.get(param, {}), self._keywords.step_options.offload
                weights = evaluation_weights(TORCH, traced, param, position, state, offload)
                if weights is not None:
                    kept = param.detach().to(weights.device, copy=True)
                    state.update({TRAINING_WEIGHTS: kept, EVALUATION_CHECKSUM: _checksum(weights)})
                    param.copy_(weights)

    @private.untraced
    def train(self) -> None:
        """Puts the training weights back, bit for bit, unless other weights have been loaded since."""
        if all(group["train_mode"] for group in self.param_groups):
            return
        with self._entering(training=True) as members:
            for _, traced, param in members:
                state = self.state.get(param, {})
                kept = state.get(TRAINING_WEIGHTS)
                if kept is not None and _checksum(param) in (
                    state[EVALUATION_CHECKSUM].cpu(),
                    _checksum(kept),
                ):
                    param.copy_(kept)
                elif state:
                    self._train_from_evaluation(param, state, traced.group.hypers)
                state.pop(TRAINING_WEIGHTS, None)
                state.pop(EVALUATION_CHECKSUM, None)

    def _train_from_evaluation(
        self, param: Tensor, state: Mapping[str, Any], hypers: Mapping[str, Any]
    ) -> None:
        """For weights that were loaded in evaluation mode. Training goes on from them."""
        if TRAINING_WEIGHTS not in state and "step" in state:
            raise RuntimeError(
                "The checkpoint was saved in evaluation mode, and its training weights have not been loaded. "
                "Load all of it, or save after optimizer.train()."
            )
