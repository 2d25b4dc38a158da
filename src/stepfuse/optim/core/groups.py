"""An optimizer's groups: their hyper-parameters and step keywords, checked, as the runtime takes them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from stepfuse.bridge.tensors import private, shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.ir.dtypes import dtype_name
from stepfuse.lang.rule import Rule
from stepfuse.optim.core import flat, ranges
from stepfuse.optim.core.wrappers import Wrappable
from stepfuse.optim.saving.host_state import HostState
from stepfuse.step.keywords import NAMES, PER_GROUP, KeywordAttributes, Keywords, separate
from stepfuse.step.request import Group, TracedGroup

# torch's choices between implementations. There is one implementation here, so most change nothing.
TORCH_FLAGS = ("foreach", "fused", "capturable", "differentiable")
_STEP_WIDE = frozenset(NAMES).difference(PER_GROUP)


def name_in(group: Mapping[str, Any], param: torch.Tensor) -> str | None:
    pairs = zip(group["params"], group.get("param_names", ()))
    return next((name for member, name in pairs if member is param), None)


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (isinstance(first, (int, float)) and first == second)


class GroupedOptimizer(KeywordAttributes, Wrappable):
    """The half of an optimizer that says what to step. `FusedOptimizer` adds the step."""

    _rule: ClassVar[Rule]
    _ranges: ClassVar[ranges.Ranges] = ranges.COMMON
    # torch keeps per-tensor scalars in float32 even for float64 parameters, and its checkpoints show it.
    _torch_scalars: ClassVar[bool] = False
    _traced_groups: list[dict[str, Any]]

    def __init__(self, params: ParamsT, defaults: dict[str, Any], options: Mapping[str, Any]) -> None:
        self._keywords, rest = separate(self._rule, options)
        self._first_keywords = self._keywords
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
            setattr(self, private.UNSCALES_ITSELF, True)
        self._origin = flat.Origin()
        self._copied_keywords: set[str] = set()  # the step-wide ones that groups came with
        super().__init__(params, defaults)
        self._check_params()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Ends `load_state_dict`, as well as unpickling."""
        super().__setstate__(state)
        self.param_groups = vars(self)["param_groups"]  # torch has gone round the setter
        vars(self).setdefault("_first_keywords", self._keywords)  # version 0.1.0 did not pickle them
        if "_origin" not in vars(self):
            self._copied_keywords = {
                name for group in self.param_groups for name in _STEP_WIDE & group.keys()
            }
            self._origin = flat.Origin()
            for group in self.param_groups:
                self._origin.add(group["params"])
        if self._keywords.offload:
            self.state.update({param: HostState(arrays) for param, arrays in self._held_state().items()})

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._traced_groups if torch.compiler.is_compiling() else vars(self._real)["param_groups"]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        # The same list under a second name, which a compiled step can read without a guard on each rate.
        vars(self._real).update(param_groups=groups, _traced_groups=groups)

    @private.untraced
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._copied_keywords.update(_STEP_WIDE.intersection(param_group))
        try:
            self._check_group(self.param_groups[-1])
        except BaseException:
            self.param_groups.pop()
            raise
        self._origin.add(self.param_groups[-1]["params"])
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
        self._check_members(group, keywords)

    def _check_members(self, group: dict[str, Any], keywords: Keywords) -> None:
        for param in group["params"]:
            shards.check_param(
                param, keywords.norm_group, bool(keywords.offload), bool(group.get("differentiable"))
            )
            keywords.check_param(param.is_complex(), dtype_name(param.dtype), TORCH.table(param) is not None)

    def _check_params(self) -> None:
        """Checks all parameters together. It runs again when a trainer has swapped some for others."""
        for group in self.param_groups:
            self._check_members(group, self._keywords_of(group))
        if found := self._origin.flat_shards(self.param_groups):
            by_fsdp = not self._origin.is_flattened(self.param_groups)
            flat.check(type(self).__name__, found, self._groups(), self._keywords, by_fsdp)

    def _rule_of(self, group: Mapping[str, Any]) -> Rule:
        return self._rule

    def _keywords_of(self, group: Mapping[str, Any]) -> Keywords:
        rule = self._rule_of(group)
        for name in _STEP_WIDE.intersection(group).difference(rule._defaults):
            if name not in group:  # it has been taken along with another
                continue
            if name not in self._copied_keywords and self._take_from_groups(name):
                continue
            # ZeRO copies the constructor's keywords into the groups before every step.
            copies = (None, getattr(self._keywords, name), getattr(self._first_keywords, name))
            if not any(group[name] is copy for copy in copies) and group[name] not in copies[1:]:
                raise ValueError(
                    f"A group has {name}={group[name]!r}, but {name} spans all groups. "
                    "Pass it to the constructor."
                )
        return self._keywords.for_group(rule, group)

    def _take_from_groups(self, name: str) -> bool:
        """Treats one value, written to every group, as an assignment. That is how skorch sets options."""
        groups = self.param_groups
        if not all(name in group and _is_same(group[name], groups[0][name]) for group in groups):
            return False
        values = [group.pop(name) for group in groups]
        try:
            self._set_keyword(name, values[0])
        except BaseException:
            for group in groups:
                group[name] = values[0]
            raise
        return True

    def _set_keyword(self, name: str, value: Any) -> None:
        before, after = self._keywords, self._keywords.assigned(self._rule, name, value)
        if name in ("ema_decay", "max_tensor_norm"):
            self._require_no_own_value(name, value)
        self._keywords = after
        try:
            if after.in_use != before.in_use:
                for group in self.param_groups:
                    self._check_group(group)
                self._check_params()
        except BaseException:
            self._keywords = before
            raise

    def _require_no_own_value(self, name: str, value: Any) -> None:
        """A group whose own value is None stays out. Any other value would win unseen."""
        own = [group[name] for group in self.param_groups if name in group]
        if len(own) == len(self.param_groups) or any(found is not None for found in own):
            raise AttributeError(
                f"{name}={value!r} would be overridden by the groups' own values, {own}. "
                f"Assign to each group's {name!r}."
            )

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
                name_of=functools.partial(name_in, group),
                scalar_dtype=("float64" if wide else "float32") if self._torch_scalars else None,
            )
        )

    def _groups(self) -> list[Group]:
        """Every parameter once, in an order that never changes."""
        return [self._group(group, group["params"], self._hypers(group)) for group in self.param_groups]

    def _members(self) -> list[tuple[TracedGroup, torch.Tensor]]:
        """Every parameter in the order of its position, with its group as it stands now."""
        groups = [TracedGroup(TORCH, group) for group in self._groups()]
        return [(traced, param) for traced in groups for param in traced.group.params]

    def _held_state(self) -> dict[torch.Tensor, dict[str, Any]]:
        """The parameters' state, without the entries that other libraries keep beside it."""
        return {key: value for key, value in self.state.items() if isinstance(key, torch.Tensor)}

    def _store(self, param: torch.Tensor, arrays: Mapping[str, Any]) -> None:
        """Replaces a parameter's state."""
        if self._keywords.offload and not isinstance(self.state[param], HostState):
            self.state[param] = HostState()
        self.state[param].clear()
        self.state[param].update(arrays)
