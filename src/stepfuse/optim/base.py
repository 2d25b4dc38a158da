"""What every stepfuse optimizer shares: groups, the step keywords, and the step itself."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, repeat
from operator import attrgetter, is_
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from stepfuse.bridge.tensors import shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.lang.dtypes import dtype_name
from stepfuse.lang.rule import Rule
from stepfuse.optim import averaging, checkpoint, graph, ranges
from stepfuse.runtime.keywords import NAMES, PER_GROUP, Keywords, separate
from stepfuse.runtime.request import Controls, Group
from stepfuse.runtime.updater import Updater

# torch's choices between implementations. There is one implementation here, so most change nothing.
TORCH_FLAGS = ("foreach", "fused", "capturable", "differentiable")
_STEP_WIDE = frozenset(NAMES).difference(PER_GROUP)
_NO_STATE: dict[str, Any] = {}
_grad_of = attrgetter("grad")


def own_arguments(frame: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's hyper-parameters, picked from its `locals()`."""
    return {
        name: value
        for name, value in frame.items()
        if name not in ("self", "params", "keywords", "__class__")
    }


class FusedOptimizer(torch.optim.Optimizer):
    """A torch optimizer that runs a rule. Subclasses name the rule, and pass their arguments up."""

    _rule: ClassVar[Rule]
    _ranges: ClassVar[ranges.Ranges] = ranges.COMMON
    # torch keeps per-tensor scalars in float32 even for float64 parameters, and its checkpoints show it.
    _torch_scalars: ClassVar[bool] = False
    # Attributes that copies and pickles carry, besides torch's.
    _persistent: ClassVar[tuple[str, ...]] = ("_keywords", "_step_supports_amp_scaling")

    def __init__(self, params: ParamsT, defaults: dict[str, Any], options: Mapping[str, Any]) -> None:
        self._keywords, rest = separate(self._rule, options)
        for name, value in rest.items():
            if name not in TORCH_FLAGS and name not in self._rule._defaults:
                known = ", ".join(dict.fromkeys([*defaults, *NAMES]))
                raise TypeError(
                    f"{type(self).__name__} has no argument {name!r} (given {value!r}). It takes: {known}."
                )
        defaults = {**defaults, **rest}
        ranges.check(defaults, self._ranges)
        if defaults.get("fused"):
            if defaults.get("differentiable"):
                raise RuntimeError("`fused` does not support `differentiable`. Drop one of them.")
            if defaults.get("foreach"):
                raise RuntimeError("`fused` and `foreach` cannot be `True` together. Neither is needed here.")
            # Only on request, as in torch: Lightning refuses to clip for optimizers that declare this.
            self._step_supports_amp_scaling = True
        self._restart()
        super().__init__(params, defaults)

    def _restart(self) -> None:
        self._updater = Updater(TORCH)
        self._averaging = False
        self._capture = graph.Capture(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **{n: vars(self)[n] for n in self._persistent if n in vars(self)}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_updater" not in vars(self):
            self._restart()
            for group in self.param_groups:
                self._capture.add(group)

    @graph.untraced
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group. It may have its own `lazy`, `ema_decay`, `state_dtype` and rounding keywords."""
        super().add_param_group(param_group)
        try:
            self._check_group(self.param_groups[-1])
        except BaseException:
            self.param_groups.pop()
            raise
        self._capture.add(self.param_groups[-1])
        if "norm_group" in self.param_groups[-1]:
            # ZeRO copies its keywords into the groups, copies them back from here, and saves them. A process
            # group can be neither pickled nor copied, and the constructor has it already.
            self.param_groups[-1]["norm_group"] = None

    def _check_group(self, group: dict[str, Any]) -> None:
        """Refuses what cannot work. Subclasses add their own reasons."""
        ranges.check(group, self._ranges, types_only=True)
        for name in self._ranges.keys() & group.keys():
            if isinstance(self._ranges[name], list) and hasattr(group[name], "shape"):
                group[name] = tuple(group[name])  # such as an array of two betas
        keywords = self._keywords_of(group)
        if group.get("differentiable") and keywords.in_use:
            raise ValueError(
                f"differentiable=True cannot be combined with {keywords.in_use[0]}: autograd does not see "
                "through the step keywords. Drop one of them."
            )
        for param in group["params"]:
            shards.check_param(
                param, keywords.norm_group, bool(keywords.offload), bool(group.get("differentiable"))
            )
            keywords.check_param(param.is_complex(), dtype_name(param.dtype), TORCH.table(param) is not None)

    def _check_gradients(self, params: list[torch.Tensor], grads: list[torch.Tensor | None]) -> None:
        """Refuses gradients that the runtime would take but that this optimizer must not."""

    def _rule_of(self, group: Mapping[str, Any]) -> Rule:
        return self._rule

    def _keywords_of(self, group: Mapping[str, Any]) -> Keywords:
        rule = self._rule_of(group)
        # ZeRO copies the constructor's keywords into the groups, so equal values pass.
        for name in _STEP_WIDE.intersection(group):
            ours = getattr(self._keywords, name)
            if (
                name not in rule._defaults
                and group[name] is not None
                and group[name] is not ours
                and group[name] != ours
            ):
                raise ValueError(
                    f"A group has {name}={group[name]!r}, but {name} spans all groups. "
                    "Pass it to the constructor."
                )
        return self._keywords.for_group(rule, group)

    def _set_keyword(self, name: str, value: Any) -> None:
        self._keywords = replace(self._keywords, **{name: value})
        for group in self.param_groups:
            if name in group and name not in self._rule_of(group)._defaults:
                group[name] = value

    def _hypers(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """The rule's arguments for a group in this step."""
        return {name: group.get(name, default) for name, default in self._rule_of(group)._defaults.items()}

    def _group(
        self, group: Mapping[str, Any], params: Sequence[torch.Tensor], hypers: Mapping[str, Any]
    ) -> Group:
        """Some or all of a torch group's parameters, as the runtime takes them."""
        wide = torch.get_default_dtype() is torch.float64
        return (
            self._keywords_of(group)
            .group(self._rule_of(group), params, hypers)
            ._replace(
                differentiable=bool(group.get("differentiable")),
                cell_dtype=("float64" if wide else "float32") if self._torch_scalars else None,
            )
        )

    def _groups(self) -> list[Group]:
        """Every parameter once, in an order that never changes."""
        return [self._group(group, group["params"], self._hypers(group)) for group in self.param_groups]

    def _members(self) -> list[tuple[Group, torch.Tensor]]:
        return [(group, param) for group in self._groups() for param in group.params]

    def _states(self, params: list[torch.Tensor]) -> list[dict[str, Any]]:
        # Hashing a tensor runs Python code, so the usual case, state in the parameters' order, avoids it.
        state = self.state
        if len(state) == len(params) and all(map(is_, state, params)):
            return list(state.values())
        return list(map(state.get, params, repeat(_NO_STATE)))

    def _controls(self) -> Controls:
        controls = self._keywords.controls
        # GradScaler sets these for the length of a step, if `_step_supports_amp_scaling` asks it to.
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if scale is not None:
            own = 1.0 if controls.loss_scale is None else controls.loss_scale
            controls = controls._replace(loss_scale=scale.double() * own)
        return controls if found_inf is None else controls._replace(found_inf=found_inf)

    def _update(self, given: Mapping[int, tuple[torch.Tensor, torch.Tensor | None]] | None = None) -> None:
        """Runs the step. `given` maps a parameter's id to the tensor to write and the gradient to use."""
        if self._averaging:
            raise RuntimeError(
                "step() was called inside `with optimizer.averaged():`. Leave the block first."
            )
        groups = self._groups()
        params = list(chain.from_iterable(group.params for group in groups))
        if given is None:
            grads = list(map(_grad_of, params))
        else:
            grads = [given[id(param)][1] for param in params]
            groups = [group._replace(params=[given[id(p)][0] for p in group.params]) for group in groups]
        self._check_gradients(params, grads)

        def store(position: int, arrays: dict[str, Any]) -> None:
            state = self.state[params[position]]
            state.clear()
            state.update(arrays)

        self._updater.step(groups, grads, self._states(params), store, self._controls())

    @graph.unwrapped_by_schedulers
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, after calling `closure` if there is one."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling():
            graph.traced_step(self)
        else:
            graph.run(self)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops every gradient, or fills it with zeros."""
        if torch.compiler.is_compiling():
            graph.traced_zero_grad(self, set_to_none)
        else:
            super().zero_grad(set_to_none)

    @graph.untraced
    def state_dict(self) -> dict[str, Any]:
        """torch's layout. Step keywords are left out: they belong to the constructor."""
        with self.register_state_dict_post_hook(checkpoint.export, prepend=True):
            return super().state_dict()

    @graph.untraced
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a checkpoint of ours or torch's. State is copied, and converted to this storage."""
        loader = checkpoint.Loader()
        # As the last pre-hook and first post-hook, so that the user's hooks see what torch's would.
        before = self.register_load_state_dict_pre_hook(loader.convert)
        with before, self.register_load_state_dict_post_hook(loader.install, prepend=True):
            super().load_state_dict(state_dict)

    @property
    @graph.untraced  # a compiled step does not declare its state, so traced code must not see it
    def state(self) -> defaultdict[torch.Tensor, Any]:
        return vars(self)["state"]

    @state.setter
    def state(self, value: defaultdict[torch.Tensor, Any]) -> None:
        vars(self)["state"] = value

    @property
    @graph.untraced
    def grad_norm(self) -> torch.Tensor | None:
        """The last step's gradient norm, unscaled and before clipping, if a keyword needed it measured."""
        norm = self._updater.verdict.norm
        if norm is None:
            return None
        wide = any(param.dtype is torch.float64 for group in self.param_groups for param in group["params"])
        return norm.clone() if wide else norm.float()

    @property
    @graph.untraced
    def skipped(self) -> bool:
        """Whether the last step was skipped for an inf or NaN gradient. On a GPU, reading it waits."""
        return bool(self._updater.verdict.skip)

    @property
    def max_grad_norm(self) -> Any:
        """The clipping threshold. It may be assigned between steps."""
        return self._keywords.max_grad_norm

    @max_grad_norm.setter
    @graph.untraced
    def max_grad_norm(self, value: Any) -> None:
        self._set_keyword("max_grad_norm", value)

    @property
    def loss_scale(self) -> Any:
        """What gradients are divided by. It may be assigned between steps."""
        return self._keywords.loss_scale

    @loss_scale.setter
    @graph.untraced
    def loss_scale(self, value: Any) -> None:
        self._set_keyword("loss_scale", value)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Swaps the weight average of `ema_decay` into the parameters, and the weights back at the end."""
        with averaging.swapped(averaging.averages(self)):
            outer, self._averaging = self._averaging, True
            try:
                yield
            finally:
                self._averaging = outer

    def averaged_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """A copy of `model.state_dict()` with the weight average in place of each parameter."""
        return averaging.export(averaging.averages(self), model)
