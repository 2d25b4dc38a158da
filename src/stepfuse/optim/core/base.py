"""What every stepfuse optimizer shares: the step, checkpoints and copies."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, repeat
from operator import attrgetter, is_
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.bridge.tensors.private import untraced
from stepfuse.optim.core import graph, wrappers
from stepfuse.optim.core.readable import ReadableOptimizer
from stepfuse.optim.gradients import backward, claims
from stepfuse.optim.saving import checkpoint
from stepfuse.optim.weights import averaging
from stepfuse.step.plan import SaveState
from stepfuse.step.request import Group, StepOptions
from stepfuse.step.updater import Updater

_NO_STATE: dict[str, Any] = {}
_grad_of = attrgetter("grad")


def own_arguments(frame: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's hyper-parameters, picked from its `locals()`."""
    return {
        name: value
        for name, value in frame.items()
        if name not in ("self", "params", "keywords", "__class__")
    }


class FusedOptimizer(ReadableOptimizer):
    """A torch optimizer that runs a rule. Subclasses name the rule, and pass their arguments up."""

    # Attributes that copies and pickles carry, besides torch's.
    _persistent: ClassVar[tuple[str, ...]] = ("_keywords", "_first_keywords", private.UNSCALES_ITSELF)

    # Whether a subclass works on sparse gradients before the step, so that they must wait for it.
    _prepares_sparse_gradients: ClassVar[bool] = False

    def __init__(self, params: ParamsT, defaults: dict[str, Any], options: Mapping[str, Any]) -> None:
        self._restart()
        super().__init__(params, defaults, options)
        if self._keywords.in_backward and not self._keywords.offload:
            backward.require_separable(self._groups())
        claims.release(graph.parameters(self))  # from an older optimizer, which a scheduler may keep alive
        if self._keywords.in_backward:  # so that a GradScaler calls `step`, which says why it cannot work
            setattr(self, private.UNSCALES_ITSELF, True)
        self._claim_gradients()
        wrappers.extend_holders(type(self))

    def _restart(self) -> None:
        self._updater = Updater(TORCH)
        self._averaging = False
        self._holds_average = False  # since `swap_in_average`, here or in the optimizer that was saved
        self._fed: dict[str, dict[int, Any]] = {}  # the next step's inputs, by the parameters' ids
        self._checked: list[int] = []  # the ids of the last step's parameters
        self._handle = graph.register(self)
        self._consumer: backward.GradientConsumer | None = None

    def _claim_gradients(self) -> None:
        if self._keywords.in_backward:
            self._consumer = self._consumer or backward.GradientConsumer(self._real)
            self._consumer.claim(graph.parameters(self))

    @untraced
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group. It may have its own `lazy`, `max_tensor_norm`, storage and average."""
        self._require_between_steps("add_param_group()")
        super().add_param_group(param_group)
        if self._consumer is not None:
            self._claim_gradients()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **{n: vars(self)[n] for n in self._persistent if n in vars(self)}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_updater" not in vars(self):
            self._restart()
        self._holds_average = bool(averaging.live_weights(self))
        self._claim_gradients()
        wrappers.extend_holders(type(self))  # Accelerate may be imported late, and loads a state dict first

    def _check_gradients(self, params: list[torch.Tensor], grads: list[torch.Tensor | None]) -> None:
        """Refuses gradients that the runtime would take but that this optimizer must not."""

    def _states(self, params: list[torch.Tensor]) -> list[dict[str, Any]]:
        # Hashing a tensor runs Python code, so the usual case, state in the parameters' order, avoids it.
        state = self.state
        if len(state) == len(params) and all(map(is_, state, params)):
            return list(state.values())
        return list(map(state.get, params, repeat(_NO_STATE)))

    def _step_options(self) -> StepOptions:
        options = self._keywords.step_options
        # GradScaler sets these for the length of a step, if the optimizer has `fused=True`.
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if scale is not None:
            own = 1.0 if options.loss_scale is None else options.loss_scale
            options = options._replace(
                loss_scale=TORCH.convert(scale, "float64", TORCH.wide_device(str(scale.device))) * own
            )
        return options if found_inf is None else options._replace(found_inf=found_inf)

    def _before_step(self) -> None:
        """Refuses a step that may not start, and reads schedules. It may run twice for one step."""
        self._require_outside_block("step()")
        self._require_live_weights("A step")

    def _prepare_step(self) -> tuple[list[Group], list[torch.Tensor]]:
        """The groups as this step takes them, and all their parameters."""
        self._before_step()
        groups = self._groups()
        params = list(chain.from_iterable(group.params for group in groups))
        if (ids := list(map(id, params))) != self._checked:
            self._check_params()
            self._checked = ids
        if self._fed:
            groups = [
                group._replace(
                    inputs={n: [own.get(id(p)) for p in group.params] for n, own in self._fed.items()}
                )
                for group in groups
            ]
        return groups, params

    def _saver(self, params: list[torch.Tensor]) -> SaveState:
        store = weakref.WeakMethod(self._real._store)  # a step that backward has begun must not keep us alive
        return lambda position, arrays: store()(params[position], arrays)  # type: ignore[misc]

    def _update(self, given: graph.Given | None = None) -> None:
        """Runs the step. `given` maps a parameter's id to the tensor to write and the gradient to use."""
        groups, params = self._prepare_step()
        if given is None:
            grads = list(map(_grad_of, params))
        else:
            grads = [given[id(param)][1] for param in params]
            groups = [group._replace(params=[given[id(p)][0] for p in group.params]) for group in groups]
        if self._consumer is not None:
            self._consumer.step(groups, params, grads)
        else:
            self._check_gradients(params, grads)
            self._updater.step(groups, grads, self._states(params), self._saver(params), self._step_options())
        self._fed = {}

    @untraced
    def feed(self, **inputs: Mapping[torch.Tensor, Any] | Iterable[Any]) -> None:
        """Gives the next step the rule's second tensors, such as `hessian=...`.

        Each is a mapping from parameters to tensors, or a tensor for every parameter in the groups' order.
        """
        params, fed = graph.parameters(self), {}
        for name, values in inputs.items():
            if name not in self._rule._inputs:
                raise TypeError(
                    f"{type(self).__name__} has no input {name!r}. Its rule takes "
                    f"{list(self._rule._inputs)}; see @sf.rule(inputs=...)."
                )
            if not isinstance(values, Mapping):
                values = [] if isinstance(values, torch.Tensor) else list(values)
                if len(values) != len(params):
                    raise ValueError(
                        f"{name} must list a tensor, or None, for each of the {len(params)} parameters. Or "
                        "give a mapping from parameters to tensors."
                    )
                values = dict(zip(params, values))
            fed[name] = {id(param): value for param, value in values.items()}
            if not fed[name].keys() <= set(map(id, params)):
                raise ValueError(f"{name} has a key that is none of this optimizer's parameters. Use those.")
        with self._updater.turn:
            self._fed.update(fed)

    @untraced
    def _run(self, given: graph.Given | None = None) -> None:
        """Takes a step, for `step()` or for a compiled graph."""
        private.note_step(self)
        recording = torch.is_grad_enabled()
        try:
            with self._updater.turn:
                self._update(given)
        finally:
            # Ctrl-C can land on the edge of the step's own no-grad block, and leave autograd off for good.
            torch.set_grad_enabled(recording)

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

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops every gradient, or fills it with zeros."""
        if self._keywords.in_backward:
            self._zero_consumed(set_to_none)
        if torch.compiler.is_compiling() and private.can_inspect_trace():
            graph.traced_zero_grad(self, set_to_none)
        else:
            super().zero_grad(set_to_none)

    @untraced
    def _zero_consumed(self, set_to_none: bool) -> None:
        assert self._consumer is not None
        with self._updater.turn:
            self._consumer.zero_grad(graph.parameters(self), set_to_none)

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Backward passes inside this block keep their gradients, even with `in_backward=True`."""
        consumer = self._consumer
        if consumer is None:  # without in_backward, that holds for every pass
            yield
            return
        outer, consumer.accumulating = consumer.accumulating, True
        try:
            yield
        finally:
            consumer.accumulating = outer

    @untraced
    def state_dict(self) -> dict[str, Any]:
        """torch's layout. Step keywords are left out: they belong to the constructor."""
        self._require_between_steps("state_dict()")
        if private.in_checkpoint_helper():  # its loader would leave the waiting weights out
            self._require_live_weights("A distributed checkpoint")
        with self._updater.turn, self.register_state_dict_post_hook(checkpoint.export, prepend=True):
            return super().state_dict()

    @untraced
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a checkpoint of ours or torch's. State is copied, and converted to this storage."""
        self._require_between_steps("load_state_dict()")
        loader = checkpoint.Loader()
        # As the last pre-hook and first post-hook, so that the user's hooks see what torch's would.
        with (
            self._updater.turn,
            self.register_load_state_dict_pre_hook(loader.convert),
            self.register_load_state_dict_post_hook(loader.install, prepend=True),
        ):
            super().load_state_dict(state_dict)
            self._holds_average = bool(averaging.live_weights(self))

    @property
    @untraced  # a compiled step does not declare its state, so traced code must not see it
    def state(self) -> defaultdict[torch.Tensor, Any]:
        return vars(self._real)["state"]

    @state.setter
    def state(self, value: defaultdict[torch.Tensor, Any]) -> None:
        vars(self._real)["state"] = value

    @untraced
    def _set_keyword(self, name: str, value: Any) -> None:
        with self._updater.turn:
            super()._set_keyword(name, value)
