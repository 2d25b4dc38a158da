"""What a user reads from an optimizer between steps: its statistics, its state and its weight average."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from stepfuse.bridge.tensors.private import untraced
from stepfuse.optim.core import inspection
from stepfuse.optim.core.groups import GroupedOptimizer
from stepfuse.optim.gradients.backward import GradientConsumer
from stepfuse.optim.weights import averaging
from stepfuse.step.updater import Updater


class ReadableOptimizer(GroupedOptimizer):
    """`FusedOptimizer` sets these attributes, and adds the step."""

    _updater: Updater
    _consumer: GradientConsumer | None
    _averaging: bool
    _holds_average: bool

    @property
    @untraced
    def grad_norm(self) -> torch.Tensor | None:
        """The last step's gradient norm, unscaled and before clipping, if a keyword needed it measured."""
        norm = self._updater.statistics.norm
        if norm is None:
            return None
        wide = any(param.dtype is torch.float64 for group in self.param_groups for param in group["params"])
        return norm.clone() if wide else norm.float()

    @property
    @untraced
    def skipped(self) -> bool:
        """Whether the last step was skipped for an inf or NaN gradient. On a GPU, reading it waits."""
        return bool(self._updater.statistics.skip)

    @property
    @untraced
    def skipped_steps(self) -> int:
        """How many steps have been skipped since this optimizer was made."""
        return self._updater.skips.total

    @property
    @untraced
    def nonfinite(self) -> list[str | int]:
        """The last step's parameters with an inf or NaN gradient, if a keyword had the norm measured.

        Each is given by its name if it came with one, or else by its position in the groups.
        """
        positions = self._updater.nonfinite()
        if not positions:
            return []
        params = [param for group in self.param_groups for param in group["params"]]
        members, listed = self._members(), {id(param): at for at, param in enumerate(params)}
        found = sorted((members[position] for position in positions), key=lambda pair: listed[id(pair[1])])
        return [traced.group.name_of(param) or listed[id(param)] for traced, param in found]

    @untraced
    def state_of(self, param: torch.Tensor) -> dict[str, Any]:
        """A copy of a parameter's state under the rule's own names, with low-bit state decoded."""
        with self._updater.turn:
            return inspection.state_of(self, param)

    def master_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """A copy of `model.state_dict()` with the float32 weights that 16-bit parameters stand for."""
        self._require_live_weights("master_state_dict()")
        with self._updater.turn:
            return averaging.export(self, model, inspection.masters(self), keep_dtypes=False)

    def summary(self) -> str:
        """A table with each parameter's name, rule, storage and bytes of state, and the totals."""
        with self._updater.turn:
            return inspection.summary(self)

    def __repr__(self) -> str:
        lines = [f"    {name}: {getattr(self._keywords, name)}\n" for name in self._keywords.in_use]
        text = super().__repr__()
        return f"{text[:-1]}\nStep keywords\n{''.join(lines)})" if lines else text

    def _require_between_steps(self, action: str) -> None:
        if self._consumer is not None:
            self._consumer.require_between_steps(action)

    def _require_outside_block(self, action: str) -> None:
        if self._averaging:
            raise RuntimeError(
                f"{action} was called inside `with optimizer.averaged():`. Leave the block first."
            )

    def _require_live_weights(self, action: str) -> None:
        if self._holds_average:
            raise RuntimeError(
                f"{action} needs the live weights, but the model holds the weight average, as a trainer's "
                "callback leaves and saves it. Use that callback here too, or call "
                "optimizer.swap_out_average() before the forward pass."
            )

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Swaps the weight average of `ema_decay` into the parameters, and the weights back at the end."""
        with self._updater.turn:  # waits for a step that another thread has begun
            outer, self._averaging = self._averaging, True
        try:
            with averaging.swapped(self):
                yield
        finally:
            self._averaging = outer

    def averaged_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """A copy of `model.state_dict()` with the weight average in place of each parameter."""
        with self._updater.turn:
            return averaging.export(self, model, averaging.averages(self), keep_dtypes=True)

    def swap_in_average(self) -> None:
        """Puts the weight average in the model until `swap_out_average`. Checkpoints keep both."""
        with self._updater.turn:
            self._require_outside_block("swap_in_average()")
            self._require_between_steps("swap_in_average()")
            if not self._holds_average:
                averaging.swap_in(self)
                self._holds_average = bool(averaging.live_weights(self))

    def swap_out_average(self) -> None:
        """Puts the live weights back, bit for bit, unless other weights have been loaded since."""
        with self._updater.turn:
            self._require_outside_block("swap_out_average()")
            if self._holds_average:
                averaging.swap_out(self)
                self._holds_average = False

    def reset_average(self) -> None:
        """Starts the average and its warm-up again from the model's weights, which become the live ones."""
        with self._updater.turn:
            self._require_outside_block("reset_average()")
            self._require_between_steps("reset_average()")
            averaging.reset(self)
            self._holds_average = False
