"""`AdaSum`: any optimizer, with the ranks' updates combined by adaptive summation in place of a mean."""

import contextlib
import math
import sys
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from stepfuse.bridge.tensors import private, shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.distributed.adasum import modes
from stepfuse.distributed.adasum.buckets import Bucket, fuse
from stepfuse.distributed.groups import get_world_size
from stepfuse.integrations.wrappers import Wrappable
from stepfuse.interrupts import uninterrupted
from stepfuse.optim.core.base import FusedOptimizer
from stepfuse.rules.adasum import keep
from stepfuse.runtime.gradients import describe_floats
from stepfuse.step.keywords import NAMES
from stepfuse.step.request import Group, StepOptions
from stepfuse.step.totals import GradientStatistics
from stepfuse.step.updater import Updater

_MODES = ("delta", "grad")


def _check_optimizer(optimizer: Any, mode: Any) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, AdaSum):
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}. Give a torch.optim.Optimizer that is no AdaSum."
        )
    if isinstance(optimizer, FusedOptimizer) and optimizer._keywords.in_backward:
        raise ValueError(
            "AdaSum cannot wrap an optimizer with in_backward=True: the ranks combine their steps after "
            "backward. Drop in_backward."
        )
    if mode not in _MODES:
        raise ValueError(f"mode={mode!r} is not supported. Give one of {_MODES}.")
    if mode == "grad" and isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(
            "mode='grad' cannot wrap LBFGS, which would stop after a different number of evaluations on each "
            "rank. Use mode='delta'."
        )
    module = sys.modules.get("torch.distributed.optim")
    if mode == "delta" and module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer):
        raise ValueError(
            "mode='delta' cannot wrap ZeroRedundancyOptimizer, in which one rank alone steps each parameter. "
            "Use mode='grad'."
        )


def _check_params(params: Sequence[torch.Tensor]) -> None:
    for position, param in enumerate(params):
        if shards.is_distributed(param) or TORCH.table(param) is not None:
            kind = "a DTensor" if shards.is_distributed(param) else "a hashed table"
            raise ValueError(
                f"Parameter {position} is {kind}, whose rows differ between ranks, but AdaSum combines whole "
                "copies. Give it an optimizer of its own."
            )
        describe_floats(TORCH, param, f"parameter {position}")


def _largest(values: Sequence[float], group: Any, size: int) -> list[float]:
    """Compares notes with the other ranks, in one all-reduce."""
    if size == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
    return shards.all_reduce(tensor, "max", (group,)).tolist()


def _require_same_model(params: Sequence[torch.Tensor], mode: str, group: Any, size: int) -> None:
    """Refuses ranks whose messages would differ in size, which gloo answers by aborting the process."""
    digest = zlib.crc32(repr([mode, *((tuple(p.shape), p.dtype, p.device.type) for p in params)]).encode())
    highest, negated = _largest([digest, -digest], group, size)
    if highest != -negated:
        raise ValueError(
            f"AdaSum's ranks differ in mode or parameters: this one has mode={mode!r} and {len(params)} "
            f"tensors of {sum(p.numel() for p in params)} elements in all. Give every rank the same mode, "
            "and the same shapes and dtypes in the same order."
        )


@torch.no_grad()
def _copy_from_first_rank(params: Sequence[torch.Tensor], group: Any) -> None:
    """Gives every rank the first one's weights."""
    for param in params:
        sent = param.detach().to(shards.transport_device(group, param.device), copy=True).contiguous()
        dist.broadcast(sent.view(-1).view(torch.uint8), group=group, group_src=0)
        # Through `data`, a graph that was built before this call stays valid where nothing changes.
        (param.data if torch.equal(sent.to(param.device), param) else param).copy_(sent)


@contextlib.contextmanager
def _unscaling(optimizer: Any, params: Sequence[torch.Tensor], scale: float) -> Iterator[None]:
    """Does for the inner optimizer what a GradScaler would have done."""
    if scale != 1 and isinstance(optimizer, FusedOptimizer):  # it divides in float32, so nothing underflows
        vars(optimizer)["grad_scale"] = torch.tensor(scale, dtype=torch.float64, device="cpu")
        try:
            yield
        finally:
            del vars(optimizer)["grad_scale"]
        return
    for param in params if scale != 1 else ():
        if param.grad is not None:
            param.grad.detach().div_(scale)
    yield


class AdaSum(Wrappable):
    """Wraps an optimizer, so that all ranks take one combined step (Maleki et al., 2020).

    Two ranks' tensors combine as `(1 - a·b / (2|a|²)) a + (1 - a·b / (2|b|²)) b`. Neighbours pair up level by
    level, and an odd one out moves up unchanged. It takes DDP's place: weights start as the first rank's,
    and stay bit-identical. If any rank has an inf or NaN gradient, all skip the step, and `skipped` says so.
    Groups, state, checkpoints and other attributes are the inner optimizer's.

    Args:
        optimizer: Any optimizer, over the same parameters on every rank.
        mode: "delta" steps on local gradients and combines the changes to the weights, so state stays local.
            "grad" combines the gradients, in `.grad`, and then steps.
        group: The process group; by default the world.

    Example:
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = AdaSum(torch.optim.SGD([weight], lr=0.25))
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.tolist()
        [0.75, 0.75]
    """

    # Otherwise a GradScaler would leave out `step` on a rank that overflowed, and the others would wait.
    _step_supports_amp_scaling = True
    _joined: int  # how many parameters have been made equal on all ranks
    _model: Any  # the group, and the parameters' layouts, as they were last checked
    _layout: list[int] | None  # the positions that the buckets cover
    _buckets: list[Bucket]
    _deltas: modes.Deltas | None

    def __init__(
        self, optimizer: torch.optim.Optimizer, mode: str = "delta", group: dist.ProcessGroup | None = None
    ) -> None:
        _check_optimizer(optimizer, mode)
        if get_world_size(group) < 0:
            raise ValueError("This process is outside `group`. Make an AdaSum on the group's ranks only.")
        self.__setstate__({"optimizer": optimizer, "mode": mode, "group": group, "_joined": 0})
        self._join()

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("optimizer", "mode", "group", "_joined")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, skipped=False, _layout=None, _deltas=None, _model=None)
        self._reader = Updater(TORCH)
        self._optimizer_step_pre_hooks = OrderedDict()
        self._optimizer_step_post_hooks = OrderedDict()
        self._patch_step_function()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "optimizer" not in vars(self):
            raise AttributeError(name)
        if name == "minimize":  # Paddle's
            raise AttributeError("minimize() would step each rank alone. Call backward(), then step().")
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("mode", "optimizer") or (name in NAMES and not hasattr(self.optimizer, name)):
            raise AttributeError(
                f"{name}={value!r} cannot be assigned to an AdaSum over {type(self.optimizer).__name__}. "
                "Make a new AdaSum, over a stepfuse optimizer if it is to take step keywords."
            )
        settable = isinstance(getattr(type(self.optimizer), name, None), property) and name != "skipped"
        if settable or name in ("param_groups", "state", "defaults"):
            setattr(self.optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.optimizer!r}, mode={self.mode!r})"

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group to the inner optimizer. Every rank must call it."""
        self.optimizer.add_param_group(param_group)
        try:
            self._join()
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's. In "delta" mode it differs between ranks, so each saves its own."""
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def _join(self) -> tuple[list[torch.Tensor], int]:
        """The parameters and the number of ranks. New parameters are checked, and made equal on all ranks."""
        params = [param for group in self.param_groups for param in group["params"]]
        size = get_world_size(self.group)
        if size < 0:
            raise RuntimeError("This AdaSum's process group has been destroyed. Make a new group and AdaSum.")
        group = self.group or dist.group.WORLD
        model = (group, [(param.shape, param.dtype, param.device) for param in params])
        if model != self._model:
            _check_params(params)
            _require_same_model(params, self.mode, group, size)
            if size > 1:
                _copy_from_first_rank(params[self._joined :], group)
                self._joined = len(params)
            self._model, self._layout, self._deltas = model, None, None
        return params, size

    def _buckets_for(self, params: Sequence[torch.Tensor], forms: Sequence[int]) -> list[Bucket]:
        """The buckets for the parameters that have a gradient on some rank."""
        layout = [position for position, form in enumerate(forms) if form != modes.ABSENT]
        if layout != self._layout:
            self._layout, self._deltas, self._buckets = None, None, []  # frees the old weights first
            adds = self.mode == "delta"
            self._buckets = fuse({p: params[p] for p in layout if params[p].numel()}, self._model[0], adds)
            self._deltas = modes.Deltas(self.optimizer, self._buckets) if adds else None
            self._layout = layout
        return self._buckets

    def _overflows(self, params: Sequence[torch.Tensor]) -> bool:
        """Whether a gradient on this rank holds an inf or a NaN. A step that changes nothing reads them."""
        states: list[dict[str, Any]] = [{} for _ in params]
        grads, options = [param.grad for param in params], StepOptions(skip_nonfinite=True)
        self._reader.step([Group(keep, params, {})], grads, states, states.__setitem__, options)
        return bool(self._reader.statistics.skip)

    @private.untraced
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one combined step, after calling `closure` if there is one. Every rank must call it."""
        params, size = self._join()
        group, inner = self._model[0], self.optimizer
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # A GradScaler sets these two for the length of a step. Its scale may differ between ranks.
        scale, found_inf = vars(self).get("grad_scale"), bool(vars(self).get("found_inf", False))
        scale = 1.0 if scale is None else float(scale)
        combines_gradients, combines_deltas = (size > 1 and self.mode == mode for mode in ("grad", "delta"))
        now = modes.clock(inner) if combines_deltas else 0
        # All ranks must take one path, so they use the least scale, the latest clock and the widest forms.
        notes = [found_inf or self._overflows(params), -scale, now, *(modes.form_of(p.grad) for p in params)]
        overflowed, negated, latest, *widest = _largest(notes, group, size)
        self.skipped, forms = bool(overflowed), list(map(int, widest))
        if overflowed:
            if isinstance(inner, FusedOptimizer):
                norm = torch.tensor(math.nan) if inner._keywords.step_options.measures else None
                inner._updater.note(GradientStatistics(norm, skip=True))
            return loss
        buckets = self._buckets_for(params, forms) if size > 1 else []
        if combines_gradients:
            modes.combine_gradients(buckets, params, forms, -negated / scale, group)
            scale = -negated
        unread = [loss]

        def evaluate() -> Any:
            """The closure for the inner optimizer, whose first call has been made already."""
            if unread or closure is None:
                return unread.pop()
            again = closure()
            if combines_gradients:
                modes.combine_gradients(buckets, params, forms, 1.0, group)
            return again

        combining = self._deltas.combining(int(latest)) if self._deltas else contextlib.nullcontext()
        # Ctrl-C between the local step and the combination would leave each rank with weights of its own.
        whole = uninterrupted if self._deltas else contextlib.nullcontext()
        with whole, combining, _unscaling(inner, params, scale):
            inner.step() if closure is None else inner.step(evaluate)
        self.skipped = combines_gradients and bool(getattr(inner, "skipped", False))
        return loss
