"""The class that every stepfuse optimizer is: a `torch.optim.Optimizer` that runs a rule."""

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from operator import attrgetter, is_
from typing import Any, ClassVar, Literal

import torch
from torch.optim.optimizer import ParamsT

from stepfuse.bridge.tensors import private, private_traced
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.bridge.tensors.private import untraced
from stepfuse.integrations import flat_shards, wrappers, zero
from stepfuse.integrations.trainers import HostState
from stepfuse.lang.rule import Rule
from stepfuse.optim.core import checkpoint, graph, inspection, ranges
from stepfuse.optim.core.groups import STEP_WIDE, KeywordCopies, assign, check_members, name_in
from stepfuse.optim.gradients import consumer_for
from stepfuse.optim.gradients.consumer import GradientConsumer, release
from stepfuse.optim.weights.swap import Swap
from stepfuse.step.keywords import KEYWORDS, PER_GROUP, KeywordAttributes, Keywords, separate
from stepfuse.step.request import Group, StepOptions, TracedGroup, members, traced_members
from stepfuse.step.updater import Updater

_NO_STATE: dict[str, Any] = {}
_grad_of = attrgetter("grad")


def own_arguments(frame: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's hyper-parameters, picked from its `locals()`."""
    return {name: frame[name] for name in frame if name not in ("self", "params", "keywords", "__class__")}


class FusedOptimizer(KeywordAttributes, wrappers.Wrappable):
    """A torch optimizer that runs a rule. Subclasses name the rule, and pass their arguments up.

    It turns torch's groups into the runtime's, and hands them to an `Updater` with the gradients.
    """

    _rule: ClassVar[Rule]
    _ranges: ClassVar[ranges.Ranges] = ranges.COMMON
    # torch keeps per-tensor scalars in float32 even for float64 parameters, and its checkpoints show it.
    _torch_scalars: ClassVar[bool] = False
    # Attributes that copies and pickles carry, besides torch's and the step keywords.
    _persistent: ClassVar[tuple[str, ...]] = ("_chosen", private.UNSCALES_ITSELF)
    _rounds_by_default: ClassVar[bool] = True
    _traced_groups: list[dict[str, Any]]

    def __init__(self, params: ParamsT, defaults: dict[str, Any], options: Mapping[str, Any]) -> None:
        self._keywords, rest = separate(self._rule, options, self._rounds_by_default)
        self._chosen = tuple(self._keywords.given)
        defaults = ranges.checked_defaults(type(self).__name__, self._rule, self._ranges, defaults, rest)
        if defaults.get("fused"):
            # Only on request, as in torch: Lightning refuses to clip for optimizers that declare this.
            setattr(self, private.UNSCALES_ITSELF, True)
        self._restart()
        super().__init__(params, defaults)
        self._check_params()
        self._follow_state()

    def _restart(self) -> None:
        """Makes all that a pickle leaves out."""
        groups = vars(self).get("param_groups", [])
        self._origin = flat_shards.Origin(groups)
        self._copies = KeywordCopies(groups)
        self._updater = Updater(TORCH)
        self._proxy = weakref.proxy(self)
        self._swap = Swap(self._proxy)
        self._fed: dict[str, dict[int, Any]] = {}  # the next step's inputs, by the parameters' ids
        self._checked: list[int] = []  # the ids of the last step's parameters
        self._handle = graph.register(self)
        self._consumer: GradientConsumer | None = None
        self._accumulating = False

    def __getstate__(self) -> dict[str, Any]:
        self._updater.require_whole("A copy")
        self._copies.settle(self)
        own = {name: vars(self)[name] for name in self._persistent if name in vars(self)}
        given = {n: v for n, v in self._keywords.given.items() if n in self._chosen or KEYWORDS[n].saved}
        return {**super().__getstate__(), **own, "_keywords": given}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Ends `load_state_dict`, as well as unpickling."""
        super().__setstate__(state)
        self.param_groups = vars(self)["param_groups"]  # torch has gone round the setter
        if "_keywords" in state:
            self._keywords = Keywords(self._rounds_by_default, **state["_keywords"])
            self._restart()
            self._follow_state()

    def _follow_state(self) -> None:
        """Acts on state and keywords that are new, loaded or unpickled."""
        if self._keywords.offload:
            self.state.update({param: HostState(arrays) for param, arrays in self._held_state().items()})
        self._swap.follow_state()
        self._consumer = consumer_for(self)
        self._claim_gradients()
        wrappers.extend_holders(type(self))  # Accelerate may be imported late, and loads a state dict first
        zero.expect()

    def __repr__(self) -> str:
        lines = "".join(f"    {name}: {getattr(self._keywords, name)}\n" for name in self._keywords.in_use)
        return f"{super().__repr__()[:-1]}\nStep keywords\n{lines})" if lines else super().__repr__()

    # Groups and their keywords

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._traced_groups if torch.compiler.is_compiling() else vars(self._real)["param_groups"]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        # The same list under a second name, which a compiled step can read without a guard on each rate.
        vars(self._real).update(param_groups=groups, _traced_groups=groups)

    @untraced
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group. It may have its own `lazy`, `max_tensor_norm`, storage and average."""
        self._require_between_steps("add_param_group()")
        super().add_param_group(param_group)
        try:
            self._copies.admit(self, param_group)
            self._check_group(param_group)
        except BaseException:
            self.param_groups.pop()
            raise
        self._origin.add(param_group["params"])
        release(param_group["params"])  # from an older optimizer, which a scheduler may keep alive
        self._claim_gradients()

    def _check_group(self, group: dict[str, Any]) -> None:
        """Refuses what cannot work. Subclasses add their own reasons."""
        ranges.check_group(group, self._ranges)
        check_members(group, self._keywords_of(group))

    def _check_params(self) -> None:
        """Checks all parameters together. It runs again when a trainer has swapped some for others."""
        for group in self.param_groups:
            check_members(group, self._keywords_of(group))
        flat_shards.check(self)
        self._swap.watch_shards()

    def _rule_of(self, group: Mapping[str, Any]) -> Rule:
        return self._rule

    def _keywords_of(self, group: Mapping[str, Any]) -> Keywords:
        return self._keywords.for_group(self._rule_of(group), group)

    @untraced
    def _set_keyword(self, name: str, value: Any) -> None:
        with self._updater.turn:
            assign(self, name, value)

    def _hypers(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """The rule's arguments for a group in this step."""
        defaults = self._rule_of(group)._defaults
        return dict(zip(defaults, map(group.get, defaults, defaults.values())))

    def _group(
        self, group: Mapping[str, Any], params: Sequence[torch.Tensor], hypers: Mapping[str, Any]
    ) -> Group:
        """Some or all of a torch group's parameters, as the runtime takes them."""
        is_common = group.keys().isdisjoint(PER_GROUP) and not group.get("differentiable")
        keywords = self._keywords if is_common else self._keywords_of(group)
        wide = torch.get_default_dtype() is torch.float64
        return Group(
            self._rule_of(group),
            params,
            hypers,
            keywords.storage,
            keywords.ema_decay,
            keywords.lazy,
            differentiable=bool(group.get("differentiable")),
            scalar_dtype=("float64" if wide else "float32") if self._torch_scalars else None,
            name_of=functools.partial(name_in, group),
            max_tensor_norm=keywords.max_tensor_norm,
        )

    def _groups(self) -> list[Group]:
        """Every parameter once, in an order that never changes."""
        groups = []
        for group in self._traced_groups:
            groups.append(self._group(group, group["params"], self._hypers(group)))
        return groups

    def _members(self) -> list[tuple[TracedGroup, torch.Tensor]]:
        """Every parameter in the order of its position, with its group as it stands now."""
        return traced_members(TORCH, self._groups())

    # The step

    @private.unwrapped_by_schedulers
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, after calling `closure` if there is one."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling() and graph.is_traceable(self):
            graph.traced_step(self)
        else:
            self._run()
        return loss

    @private.untraced_once_imported
    def _run(self, given: graph.Given | None = None) -> None:
        """Takes a step, for `step()` or for a compiled graph."""
        vars(self)[private.HAS_STEPPED] = True
        with self._updater.turn:
            self._update(given)

    def _update(self, given: graph.Given | None = None) -> None:
        """Runs the step. `given` maps a parameter's id to the tensor to write and the gradient to use."""
        groups, params = self._prepare_step()
        if given is None:
            grads = list(map(_grad_of, params))
        else:
            grads = [given[id(param)][1] for param in params]
            groups = [group._replace(params=[given[id(p)][0] for p in group.params]) for group in groups]
        if self._consumer is not None:
            self._consumer.step(self._real, groups, params, grads)
            self._consumer.claim(params)
        else:
            self._check_gradients(params, grads)
            self._updater.step(groups, grads, *self._step_arguments(params))
        self._fed = {}

    def _prepare_step(self) -> tuple[list[Group], list[torch.Tensor]]:
        """The groups as this step takes them, and all their parameters."""
        self._before_step()
        if not STEP_WIDE.isdisjoint(chain.from_iterable(self._traced_groups)):
            self._copies.settle(self)
        groups = self._groups()
        params, _ = members(groups)
        if (ids := list(map(id, params))) != self._checked:
            self._check_params()
            self._checked = ids
        for number, group in enumerate(groups) if self._fed else ():
            inputs = {name: [own.get(id(p)) for p in group.params] for name, own in self._fed.items()}
            groups[number] = group._replace(inputs=inputs)
        return groups, params

    def _before_step(self) -> None:
        """Refuses a step that may not start, and reads schedules. It may run twice for one step."""
        self._swap.require_live("A step")

    def _only_creates_state(self) -> bool:
        """Whether this step must leave no other mark, since a checkpoint's helper is asking for the state."""
        return not self.state and checkpoint.asks_for_state(self)

    def _check_gradients(self, params: list[torch.Tensor], grads: list[torch.Tensor | None]) -> None:
        """Refuses gradients that the runtime would take but that this optimizer must not."""

    def _step_arguments(self, params: list[torch.Tensor]) -> tuple[Any, Any, StepOptions]:
        """What the updater needs beside groups and gradients: states, a way to replace one, and options."""
        owner = self._proxy  # a step that backward has begun must not keep us alive
        # Hashing a tensor runs Python code, so neither way does it. Mostly state is in the parameters' order.
        held = vars(owner)["state"]
        states = list(held.values())
        if len(held) != len(params) or not all(map(is_, held, params)):
            states = list(map(dict(zip(map(id, held), states)).get, map(id, params), repeat(_NO_STATE)))
        return states, lambda position, arrays: owner._store(params[position], arrays), self._step_options()

    def _step_options(self) -> StepOptions:
        options = self._keywords.step_options
        # GradScaler sets these for the length of a step, if the optimizer has `fused=True`.
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if scale is not None:
            scale = TORCH.convert(scale, "float64", TORCH.wide_device(str(scale.device)))
            options = options._replace(loss_scale=scale * self._keywords.loss_scale)
        return options if found_inf is None else options._replace(found_inf=found_inf)

    @untraced
    def feed(self, **inputs: Mapping[torch.Tensor, Any] | Iterable[Any]) -> None:
        """Gives the next step the rule's second tensors, such as `hessian=...`.

        Each is a mapping from parameters to tensors, or a tensor for every parameter in the groups' order.
        """
        fed = {name: ranges.checked_input(self, name, values) for name, values in inputs.items()}
        with self._updater.turn:
            self._fed.update(fed)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops every gradient, or fills it with zeros."""
        if self._consumer is not None:
            self._give_up_step()
        if torch.compiler.is_compiling() and private_traced.can_inspect_trace():
            graph.traced_zero_grad(self, set_to_none)
        else:
            super().zero_grad(set_to_none)

    @untraced
    def _give_up_step(self) -> None:
        self._require_between_steps("zero_grad()")
        self._claim_gradients()

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Backward passes inside this block keep their gradients, even with `in_backward=True`."""
        outer, self._accumulating = self._accumulating, True
        try:
            yield
        finally:
            self._accumulating = outer

    def _claim_gradients(self) -> None:
        if self._consumer is not None:
            self._consumer.claim(graph.parameters(self))

    def _require_between_steps(self, action: str) -> None:
        if self._consumer is not None:
            self._consumer.before(action)

    # What the last step found

    @property
    @untraced
    def grad_norm(self) -> torch.Tensor | None:
        """The last step's gradient norm, unscaled and before clipping, if a keyword needed it measured."""
        norm = self._updater.statistics.norm
        if norm is None:
            return None
        return norm.clone() if torch.float64 in {p.dtype for p in graph.parameters(self)} else norm.float()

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
        return inspection.nonfinite(self)

    # State and checkpoints

    @property
    @untraced  # a compiled step does not declare its state, so traced code must not see it
    def state(self) -> defaultdict[torch.Tensor, Any]:
        return vars(self._real)["state"]

    @state.setter
    def state(self, value: defaultdict[torch.Tensor, Any]) -> None:
        vars(self._real)["state"] = value

    def _held_state(self) -> dict[torch.Tensor, dict[str, Any]]:
        """The parameters' state, without the entries that other libraries keep beside it."""
        return {key: value for key, value in self.state.items() if isinstance(key, torch.Tensor)}

    def _store(self, param: torch.Tensor, arrays: Mapping[str, Any]) -> None:
        """Replaces a parameter's state."""
        if self._keywords.offload and not isinstance(self.state[param], HostState):
            self.state[param] = HostState()
        self.state[param].clear()
        self.state[param].update(arrays)

    @untraced
    def state_dict(self) -> dict[str, Any]:
        """torch's layout, with the step keywords that shape training in its groups."""
        self._require_between_steps("state_dict()")
        self._copies.settle(self)
        with self._updater.turn, self.register_state_dict_post_hook(checkpoint.export, prepend=True):
            self._updater.require_whole("state_dict()")
            return super().state_dict()

    @untraced
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a checkpoint of ours or torch's, with the step keywords that the constructor was not given.

        State is copied, and converted to the storage that the keywords then ask for.
        """
        self._require_between_steps("load_state_dict()")
        loader = checkpoint.Loader()
        # As the last pre-hook and first post-hook, so that the user's hooks see what torch's would.
        with (
            self._updater.turn,
            self.register_load_state_dict_pre_hook(loader.convert),
            self.register_load_state_dict_post_hook(loader.install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @untraced
    def state_of(self, param: torch.Tensor) -> dict[str, Any]:
        """A copy of a parameter's state under the rule's own names, with low-bit state decoded."""
        with self._updater.turn:
            return inspection.state_of(self, param)

    def master_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """A copy of `model.state_dict()` with the float32 weights that 16-bit parameters stand for."""
        self._swap.require_live("master_state_dict()")
        with self._updater.turn:
            return inspection.model_state(self, model, inspection.masters(self), keep_dtypes=False)

    def summary(self) -> str:
        """A table with each parameter's name, rule, storage and bytes of state, and the totals."""
        with self._updater.turn:
            return inspection.summary(self)

    # The weight average

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Swaps the weight average of `ema_decay` into the model, and the live weights back at the end."""
        outer = self._swap.holds_average
        keep = None  # a refusal to start must not settle which weights are live
        try:
            self._swap.show(average=True)
            keep = "live"
            yield
        finally:
            self._swap.show(average=outer, keep=keep)

    def averaged_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """A copy of `model.state_dict()` with the weight average in place of each parameter."""
        with self._updater.turn:
            return inspection.model_state(self, model, self._swap.averages(), keep_dtypes=True)

    def swap_in_average(self) -> None:
        """Puts the weight average in the model until `swap_out_average`. Checkpoints keep both."""
        self._swap.show(average=True)

    def swap_out_average(self, *, keep: Literal["live", "model"] | None = None) -> None:
        """Puts the live weights back, bit for bit.

        Args:
            keep: Needed if the model has been written meanwhile. "live" undoes that, and "model" trains on
                from what the model holds, such as weights that you have loaded.
        """
        self._swap.show(average=False, keep=keep)

    def reset_average(self) -> None:
        """Starts the average and its warm-up again from the model's weights, which become the live ones."""
        with self._updater.turn:
            self._swap.reset_average()
