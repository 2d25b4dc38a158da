"""`from_rule`: a torch optimizer class for any rule."""

import functools
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.lang.rule import Rule, require_rule
from stepfuse.optim.core import ranges
from stepfuse.optim.core.base import FusedOptimizer
from stepfuse.optim.core.graph import Given
from stepfuse.optim.core.step_keywords import StepKeywords
from stepfuse.optim.weights.evaluation import EvaluatingOptimizer
from stepfuse.step.request import check_rule


class _RuleOptimizer(FusedOptimizer):
    def __init__(self, params: ParamsT, *args: Any, **options: Any) -> None:
        names = list(self._rule._defaults)
        if len(args) > len(names) or any(name in options for name in names[: len(args)]):
            raise TypeError(
                f"{type(self).__name__} got too many values in {args}. It takes, in order: {names}."
            )
        hypers = {**dict(zip(names, args)), **{name: options.pop(name) for name in names if name in options}}
        defaults = self._rule._complete(hypers)
        if self._rule._evaluation is not None:
            defaults["train_mode"] = True
        super().__init__(params, defaults, options)
        check_rule(TORCH, self._groups())

    def _update(self, given: Given | None = None) -> None:
        if self._only_creates_state():
            # A user's rule may move the weights even at a rate of 0.
            given = {id(param): (_stand_in(param), param.grad) for _, param in self._members()}
        super()._update(given)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if type(self) is not _optimizer_class(self._rule):
            return super().__reduce_ex__(protocol)
        return _blank, (self._rule,), self.__getstate__()  # the class has no name to be imported by


def _stand_in(param: Tensor) -> Tensor:
    """A copy to write in a parameter's place. A hashed table has none, and updates only the rows named."""
    return param if TORCH.table(param) is not None else param.detach().clone()


def _blank(rule: Rule) -> FusedOptimizer:
    return object.__new__(_optimizer_class(rule))


@functools.cache
def _optimizer_class(rule: Rule) -> type[FusedOptimizer]:
    parameters = [
        Parameter("params", Parameter.POSITIONAL_OR_KEYWORD),
        *(Parameter(name, Parameter.KEYWORD_ONLY, default=value) for name, value in rule._defaults.items()),
        Parameter("keywords", Parameter.VAR_KEYWORD, annotation=Unpack[StepKeywords]),
    ]
    has_rate = isinstance(rule._defaults.get("lr"), (int, float))
    members = {
        "_rule": rule,
        "_ranges": {"lr": ranges.RATE} if has_rate else {},
        "__doc__": rule.__doc__,
        "__signature__": Signature(parameters),
    }
    bases = (_RuleOptimizer,) if rule._evaluation is None else (_RuleOptimizer, EvaluatingOptimizer)
    return type(rule.__name__, bases, members)


def from_rule(rule: Rule) -> Callable[..., FusedOptimizer]:
    """The `torch.optim.Optimizer` class that runs a rule.

    Its constructor takes the parameters, then the rule's hyper-parameters and the step keywords. If the
    rule names evaluation weights, the optimizer has `eval()` and `train()`.

    Example:
        >>> import torch, stepfuse as sf
        >>> @sf.rule
        ... def sign_descent(param, grad, state, *, lr=0.1):
        ...     return param - lr * sf.sign(grad)
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = sf.optim.from_rule(sign_descent)([weight], lr=0.25)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.tolist()
        [0.75, 0.75]
    """
    require_rule(rule)
    return _optimizer_class(rule)
