"""What Paddle's optimizers share: multiplied rates, clips, a scheduler, `clear_grad` and `minimize`."""

import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfuse.bridge.tensors import private, private_traced
from stepfuse.bridge.tensors.private import untraced
from stepfuse.compat.base import Named, PortedOptimizer, listed, named, params_of, require
from stepfuse.compat.paddle.clip import ClipGradBase
from stepfuse.compat.paddle.lr import LRScheduler, require_state
from stepfuse.optim.core import graph, ranges
from stepfuse.optim.core.ranges import ANY, RATE, Range, Ranges
from stepfuse.optim.gradients.spent import Spender
from stepfuse.step.request import Group

_SCHEDULER_KEY = "LR_Scheduler"
_RANGES: Ranges = {
    **dict.fromkeys(("lr", "learning_rate", "lr_ratio"), RATE),
    **dict.fromkeys(("beta1", "beta2"), Range(0, 1, "[)")),
    **dict.fromkeys(("epsilon", "weight_decay", "momentum", "lars_coeff", "lars_weight_decay"), Range()),
    "rescale_grad": ANY,
}
_FLAGS = ("amsgrad", "use_nesterov")


class Trait(NamedTuple):
    """How one parameter differs from the rest of its group."""

    lr_ratio: float = 1.0
    exempt: bool = False  # from the decay that `_exemptable` names
    float32_state: bool = False


def settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checked group keys, as plain numbers and flags. Tensors are kept, to be read at every step."""
    found = dict(given)
    if "weight_decay" in found and found["weight_decay"] is None:
        found["weight_decay"] = 0.0
    ranges.check(found, _RANGES)
    for name, value in found.items():
        if name in _FLAGS:
            found[name] = bool(value)
        elif name in _RANGES and (name == "weight_decay" or not isinstance(value, Tensor)):
            found[name] = float(value)  # Paddle reads a tensor decay only once
    return found


def _checked_clip(clip: Any) -> ClipGradBase | None:
    wanted = "None, ClipGradByGlobalNorm, ClipGradByNorm or ClipGradByValue"
    require(clip is None or isinstance(clip, ClipGradBase), "grad_clip", clip, wanted, TypeError)
    return clip


def _is_frozen(param: Tensor) -> bool:
    """Paddle's `stop_gradient`. A plain tensor is not frozen: its gradient is set by hand."""
    return not param.requires_grad and isinstance(param, torch.nn.Parameter)


class _Cleared:
    """The zeros that `clear_grad` left, known by their identity and version."""

    def __init__(self, grads: Iterable[Tensor | None] = ()) -> None:
        self._seen = {
            id(grad): (weakref.ref(grad), private.version(grad)) for grad in grads if grad is not None
        }

    def _holds(self, grad: Tensor) -> bool:
        reference, version = self._seen.get(id(grad), (None, None))
        return reference is not None and reference() is grad and private.version(grad) == version

    def are_all_of(self, grads: Iterable[Tensor | None]) -> bool:
        """Whether there are such zeros, and no other gradient. It never waits for a device."""
        return bool(self._seen) and all(grad is None or self._holds(grad) for grad in grads)


def _all_zero(grads: Iterable[Tensor]) -> bool:
    # Smallest first, so that the usual answer costs one short sweep.
    return not any(
        private.has_entries(grad) if grad.is_sparse else grad.any() for grad in sorted(grads, key=torch.numel)
    )


def _leaves(loss: Tensor) -> dict[int, Tensor]:
    """The tensors whose gradients the loss's graph accumulates, by id."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(below for below, _ in node.next_functions)
    return {id(node.variable): node.variable for node in seen if hasattr(node, "variable")}


@untraced
def _backward(loss: Tensor, params: Sequence[Tensor]) -> None:
    """Gives gradients to `params` alone, since the loss's other leaves may be another optimizer's."""
    own, leaves = set(map(id, params)), _leaves(loss)
    if own <= leaves.keys():
        loss.backward(inputs=params)
        return
    # `inputs` would skip a parameter that is not in the graph, as under a reentrant checkpoint or FSDP.
    others = [(leaf, leaf.grad) for key, leaf in leaves.items() if key not in own]
    try:
        for leaf, _ in others:
            leaf.grad = None
        loss.backward()
    finally:
        for leaf, grad in others:
            leaf.grad = grad


def _compute_if_missing(loss: Tensor, params: Sequence[Tensor]) -> bool:
    """Runs the backward pass unless gradients have arrived, and says whether it did. Zeros do not count."""
    grads = [param.grad for param in params if param.grad is not None]
    # By value, since FSDP and writes through `.data` fill a cleared gradient without moving its version.
    if grads and (torch.compiler.is_compiling() or not loss.requires_grad or not _all_zero(grads)):
        return False
    trainable = [param for param in params if param.requires_grad]
    if torch.compiler.is_compiling() and private_traced.traces_backward():
        loss.backward(inputs=trainable)  # without that setting, any backward pass ends the graph
        return True
    try:
        _backward(loss, trainable)
    except RuntimeError as error:
        # The zeros were the result of a backward pass, which has freed the graph.
        if not grads or "a second time" not in str(error):
            raise
        return False
    return True


class Optimizer(PortedOptimizer):
    """A torch optimizer with Paddle's groups. In each, `lr` is the base rate and `learning_rate` a factor."""

    _ranges = _RANGES
    _exemptable = "weight_decay"
    _persistent = (*PortedOptimizer._persistent, "_scheduler", "_grad_clip")

    def __init__(self, arguments: Mapping[str, Any], keywords: Mapping[str, Any]) -> None:
        """`arguments` are the constructor's own, under the names that `Adam` has for them."""
        rate = arguments["learning_rate"]
        if arguments["parameters"] is None:
            raise AttributeError("parameters is None. Give those to train, as Paddle's eager mode needs.")
        items = listed("parameters", arguments["parameters"])
        groups = items if not items or isinstance(items[0], dict) else [{"params": items}]
        wanted = "a float or a scheduler, as Paddle requires"
        require(isinstance(rate, (float, LRScheduler)), "learning_rate", rate, wanted, TypeError)
        self._scheduler = rate if isinstance(rate, LRScheduler) else None
        self._grad_clip = _checked_clip(arguments["grad_clip"])
        if arguments["multi_precision"]:
            keywords = {**keywords, "master_weights": True}
        if arguments.get("lazy_mode"):
            keywords = {**keywords, "lazy": True}
        defaults = {name: value for name, value in arguments.items() if name in (*_RANGES, *_FLAGS)}
        defaults.update(lr=rate if self._scheduler is None else rate(), learning_rate=1.0)
        super().__init__(groups, settings(defaults), keywords)

    def _restart(self) -> None:
        super()._restart()
        self._cleared = _Cleared()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            self._reserve_scheduler_key(group)

    def _reserve_scheduler_key(self, group: dict[str, Any]) -> None:
        """torch restores from a flattened checkpoint only the keys that a live group has."""
        group.pop(_SCHEDULER_KEY, None)
        if self._scheduler is not None:
            group[_SCHEDULER_KEY] = None

    @untraced
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group. Its `learning_rate` multiplies the base rate; its other keys replace the defaults."""
        members = named(params_of(param_group), "params")
        if "lr" in param_group:
            raise ValueError(
                f"A group has lr={param_group['lr']!r}, which Paddle would ignore. Give learning_rate, a "
                "factor on the optimizer's rate."
            )
        given = dict(param_group)
        clip = _checked_clip(given.pop("grad_clip", self._grad_clip))
        if "lazy_mode" in given:
            given["lazy"] = bool(given.pop("lazy_mode"))
        if self.param_groups:
            given["lr"] = self.get_lr()
        self._add(settings(given), members, {"clip": clip})
        self._reserve_scheduler_key(self.param_groups[-1])

    def _trait(self, member: Named) -> Trait:
        return Trait()

    def _part(self, number: int, params: list[Tensor], trait: Trait) -> Group:
        group, clip = self.param_groups[number], self._extras[number].objects["clip"]
        values = {
            **group,
            "lr": group["lr"] * group["learning_rate"] * trait.lr_ratio,
            "clip": None if clip is None else clip._argument(),
        }
        if trait.exempt:
            values[self._exemptable] = 0.0
        part = self._group(group, params, self._hypers(values))
        storage = part.storage
        if trait.float32_state and storage.state_dtype is None and not storage.stochastic_rounding:
            storage = storage._replace(state_dtype="float32")
        return part._replace(storage=storage, scope=number)

    def _before_step(self) -> None:
        super()._before_step()
        if self._scheduler is not None:
            for number in range(len(self.param_groups)):
                self._set_scheduled_rate(number, self._scheduler())

    def _update(self, given: graph.Given | None = None) -> None:
        if given and self._cleared.are_all_of(grad for _, grad in given.values()):
            warnings.warn(
                "A compiled step found only the zeros that clear_grad() left, which a compiled minimize() "
                "takes for gradients. Call loss.backward() first, or clear_grad(set_to_zero=False).",
                stacklevel=1,
            )
        params = self._parameters()
        if frozen := list(filter(_is_frozen, params)):  # decay and momentum must not go on from their zeros
            given = dict(given or {id(param): (param, param.grad) for param in params})
            given.update({id(param): (given[id(param)][0], None) for param in frozen})
        super()._update(given)

    @untraced
    def get_lr(self) -> float:
        """The base rate of the next step."""
        return float(self.param_groups[0]["lr"]) if self._scheduler is None else self._scheduler()

    @untraced
    def set_lr(self, value: float) -> None:
        """Changes the base rate of an optimizer that has no scheduler."""
        if self._scheduler is not None:
            raise RuntimeError(f"set_lr({value!r}) would be undone by the scheduler. Step that instead.")
        ranges.check({"lr": value}, self._ranges)
        for group in self.param_groups:
            group["lr"] = float(value)

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Fills the gradients with zeros, as Paddle does, or with `set_to_zero=False` drops them."""
        self.zero_grad(set_to_none=not set_to_zero)

    def clear_gradients(self, set_to_zero: bool = True) -> None:
        """`clear_grad`, under Paddle's older name."""
        self.clear_grad(set_to_zero)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops every gradient, or fills it with zeros."""
        super().zero_grad(set_to_none)
        if not torch.compiler.is_compiling():
            self._cleared = _Cleared(param.grad for param in self._parameters())

    def minimize(self, loss: Tensor) -> tuple[None, list[tuple[Tensor, Tensor]]]:
        """Takes one step on `loss`, and returns `(None, [(parameter, gradient), ...])`.

        After `loss.backward()` it uses those gradients, as Paddle's eager mode does. If there are none, it
        computes them for this step alone, as Paddle's static mode does, and leaves `.grad` as None.
        """
        if not isinstance(loss, Tensor):
            raise TypeError(f"loss is a {type(loss).__name__}. Give the tensor, before calling item() on it.")
        if torch.compiler.is_compiling() and not graph.is_traceable(self):
            return self._minimize_untraced(loss)  # shards and tables get their gradients outside the graph
        params = [param for param in self._parameters() if not _is_frozen(param)]
        is_consumed = isinstance(self._consumer, Spender) and self._consumer.has_spent
        differentiates = not is_consumed and _compute_if_missing(loss, params)
        try:
            self.step()
            return None, [(param, param.grad) for param in params if param.grad is not None]
        finally:
            if differentiates:
                self.zero_grad(set_to_none=True)

    @untraced
    def _minimize_untraced(self, loss: Tensor) -> tuple[None, list[tuple[Tensor, Tensor]]]:
        return self.minimize(loss)

    @untraced
    def state_dict(self) -> dict[str, Any]:
        """torch's layout, with the scheduler's progress."""
        saved = super().state_dict()
        # In the groups, because distributed checkpoints drop any other top-level key.
        if self._scheduler is not None:
            for group in saved["param_groups"]:
                group[_SCHEDULER_KEY] = self._scheduler.state_dict()
        return saved

    @untraced
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continues from `state_dict()`. The scheduler moves to where the saved one was."""
        saved = next((group.get(_SCHEDULER_KEY) for group in state_dict["param_groups"]), None)
        if saved is not None:
            require_state(saved)
        super().load_state_dict(state_dict)
        if saved is not None and self._scheduler is not None:
            self._scheduler.set_state_dict(saved)

    def set_state_dict(self, state_dict: dict[str, Any]) -> None:
        """`load_state_dict`, under Paddle's name."""
        self.load_state_dict(state_dict)
