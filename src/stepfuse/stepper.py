"""`Stepper`: a rule on plain arrays of any framework."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from stepfuse.bridge import adapter_for
from stepfuse.lang.rule import Rule, require_rule
from stepfuse.runtime.gradients import describe_floats
from stepfuse.step import checkpoints
from stepfuse.step.keywords import KeywordAttributes, Keywords, separate, storable
from stepfuse.step.request import Group, TracedGroup, check_rule
from stepfuse.step.updater import Updater


def _listed(arrays: Iterable[Any], name: str) -> list[Any]:
    is_listing = isinstance(arrays, Iterable) and not isinstance(arrays, (Mapping, set, str))
    if hasattr(arrays, "shape") or not is_listing:
        raise TypeError(f"{name} is a {type(arrays).__name__}. Give a list of arrays, even for one.")
    return list(arrays)


class Stepper(KeywordAttributes):
    """Updates NumPy, torch, Paddle or MindSpore arrays in place, by a rule.

    Args:
        rule: A built-in rule or your own.
        params: The arrays to update.
        **options: The rule's hyper-parameters, and step keywords such as `max_grad_norm`.

    Attributes:
        params: The arrays.
        hypers: The hyper-parameters, read at every step. Assign to its items to follow a schedule.
        state: One mapping of state arrays for each parameter.

    Example:
        >>> import numpy as np, stepfuse as sf
        >>> weight = np.ones(3, np.float32)
        >>> stepper = sf.Stepper(sf.rules.sgd, [weight], lr=0.5)
        >>> stepper.step([np.array([1, 2, 4], np.float32)])
        >>> weight.tolist()
        [0.5, 0.0, -1.0]
    """

    def __init__(self, rule: Rule, params: Iterable[Any], **options: Any) -> None:
        require_rule(rule)
        self._rule = rule
        self.params = _listed(params, "params")
        if not self.params:
            raise ValueError("params is empty. Give at least one array.")
        self._keywords, hypers = separate(rule, options)
        self._chosen = tuple(self._keywords.given)
        for name in {"in_backward", "grad_dtype"}.intersection(self._keywords.in_use):
            raise ValueError(
                f"{name}={getattr(self, name)!r} needs torch's autograd, and a Stepper is handed its "
                "gradients. Use sf.optim.from_rule(rule)."
            )
        self.hypers = rule._complete(hypers)
        self.state: list[dict[str, Any]] = [{} for _ in self.params]
        self._start()
        for position, param in enumerate(self.params):
            found = describe_floats(self._adapter, param, f"parameter {position}")
            if self._adapter.table(param) is not None:
                self._keywords.check_param(False, found.dtype, is_table=True)
            if adapter_for([param]) is not self._adapter:
                raise TypeError(
                    f"parameter {position} is a {type(param).__name__}, and parameter 0 a "
                    f"{type(self.params[0]).__name__}. Give torch's tensors a Stepper of their own."
                )
        check_rule(self._adapter, [self._group({})])

    def _start(self) -> None:
        self._adapter = adapter_for(self.params)
        self._updater = Updater(self._adapter)

    def __getstate__(self) -> dict[str, Any]:
        self._updater.require_whole("A copy")
        state = {name: value for name, value in vars(self).items() if name not in ("_adapter", "_updater")}
        return {**state, "_keywords": self._keywords.given}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _keywords=Keywords(**state["_keywords"]))
        self._start()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("hypers", ()) and name not in vars(self):
            raise AttributeError(f"{name}={value!r} would not be read. Assign to hypers[{name!r}].")
        super().__setattr__(name, value)

    def _set_keyword(self, name: str, value: Any) -> None:
        with self._updater.turn:
            self._keywords = self._keywords.assigned(self._rule, name, value)

    def _group(self, overrides: Mapping[str, Any]) -> Group:
        inputs = {name: overrides[name] for name in self._rule._inputs if overrides.get(name) is not None}
        for name in inputs:
            inputs[name] = _listed(inputs[name], name)
            if len(inputs[name]) != len(self.params):
                raise ValueError(
                    f"{name} has {len(inputs[name])} entries for {len(self.params)} parameters. Give one "
                    "for each."
                )
        own = {name: value for name, value in overrides.items() if name not in self._rule._inputs}
        group = self._keywords.group(self._rule, self.params, self._rule._complete({**self.hypers, **own}))
        return group._replace(scalar_dtype="float64", inputs=inputs)

    def step(self, grads: Iterable[Any], /, **hypers: Any) -> None:
        """Takes one step.

        Args:
            grads: For each parameter an array, None to leave it out, or `(indices, values)` for some rows.
            **hypers: Hyper-parameters for this step only, such as a scheduled `lr`. For each of the rule's
                `inputs`, a list like `grads`.
        """
        grads = _listed(grads, "grads")
        if not len(grads) == len(self.params) == len(self.state):
            raise ValueError(
                f"grads has {len(grads)} entries for {len(self.params)} parameters and {len(self.state)} "
                "states. Give one for each, with None for a parameter to leave out."
            )
        with self._updater.turn:
            groups, options = [self._group(hypers)], self._keywords.step_options
            self._updater.step(groups, grads, self.state, self.state.__setitem__, options)

    @property
    def grad_norm(self) -> float | None:
        """The last step's gradient norm before clipping, with `max_grad_norm` or `skip_nonfinite`."""
        norm = self._updater.statistics.norm
        return None if norm is None else float(norm)

    @property
    def skipped(self) -> bool:
        """Whether `skip_nonfinite` skipped the last step."""
        return bool(self._updater.statistics.skip)

    @property
    def nonfinite(self) -> list[int]:
        """The positions of the last step's inf or NaN gradients, with `max_grad_norm` or `skip_nonfinite`."""
        return self._updater.nonfinite()

    @property
    def skipped_steps(self) -> int:
        """How many steps this stepper has skipped."""
        return self._updater.skips.total

    def evaluation_weights(self) -> list[Any]:
        """For each parameter, the weights that the rule names for evaluation. Without any, the parameter."""
        with self._updater.turn:
            traced, offload = TracedGroup(self._adapter, self._group({})), self._keywords.step_options.offload
            found = [
                checkpoints.evaluation_weights(self._adapter, traced, param, position, state, offload)
                for position, (param, state) in enumerate(zip(self.params, self.state))
            ]
        return [param if weights is None else weights for param, weights in zip(self.params, found)]

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, the hyper-parameters and the step keywords that shape training."""
        with self._updater.turn:
            self._updater.require_whole("state_dict()")
            traced = TracedGroup(self._adapter, self._group({}))
            states = [
                {**state, **checkpoints.awaited_state(traced, param, position, state)}
                for position, (param, state) in enumerate(zip(self.params, self.state))
            ]
            saved = {"stepfuse_format": checkpoints.format_of(states), "hypers": self.hypers, "state": states}
            return copy.deepcopy({**saved, "keywords": storable(self._keywords.given)})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues from `state_dict()`. Step keywords that the constructor was given win over the saved."""
        if not (isinstance(state_dict, Mapping) and {"stepfuse_format", "hypers", "state"} <= {*state_dict}):
            raise ValueError("state_dict is not a Stepper's. Give what Stepper.state_dict() returned.")
        checkpoints.require_known_format(state_dict["stepfuse_format"])
        if len(state_dict["state"]) != len(self.params):
            raise ValueError(
                f"state_dict holds {len(state_dict['state'])} parameters, and this stepper "
                f"{len(self.params)}. Load the checkpoint that belongs to these arrays."
            )
        with self._updater.turn:
            keywords = self._keywords.resumed(state_dict.get("keywords", {}), self._chosen)
            hypers = self._rule._complete({**self.hypers, **copy.deepcopy(state_dict["hypers"])})
            group = keywords.group(self._rule, self.params, hypers)._replace(scalar_dtype="float64")
            offload = keywords.step_options.offload
            traced = TracedGroup(self._adapter, group)
            self.state = [
                checkpoints.loaded_state(self._adapter, traced, param, position, state, offload)
                for position, (param, state) in enumerate(zip(self.params, state_dict["state"]))
            ]
            self.hypers, self._keywords = hypers, keywords
            self._updater.is_torn = False
