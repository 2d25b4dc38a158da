"""What happens to gradients before a rule sees them: unscaling, clipping and skipping, as graph rewrites."""

import math
from enum import Enum
from typing import NamedTuple

from stepfuse.ir.extents import TENSOR
from stepfuse.ir.graph import Axes, Node, Slot, Total, const, node
from stepfuse.lang.expr import Expr, leaf
from stepfuse.lang.functions import has_plain_form, minimum, sqrt

SQUARES = Total("the gradients' squares")
FINITE = Total("a sum that is finite if the gradients are")
GROUP_SQUARES = Total("the squares of a group's gradients", "group")
NORM = "<grad's norm>"  # a number that may come beside a gradient


class Option(str, Enum):
    """The arguments that step keywords supply. No hyper-parameter can have such a name."""

    LOSS_SCALE = "<loss_scale>"
    MAX_GRAD_NORM = "<max_grad_norm>"
    MAX_TENSOR_NORM = "<max_tensor_norm>"
    EMA_DECAY = "<ema_decay>"
    SKIP = "<skip>"
    GROUP_NORM = "<group's norm>"  # replaced before it runs

    def __str__(self) -> str:
        return self.value


class GradientHandling(NamedTuple):
    """Which of those things a step does."""

    unscale: bool = False
    clip: bool = False
    measure: bool = False  # the gradients' norm is taken, to clip or to look for inf and NaN
    skip: bool = False
    clip_tensor: bool = False
    skip_tensor: bool = False  # a tensor is left alone unless the `NORM` beside its gradient is finite

    @property
    def enabled(self) -> Node:
        """The condition under which the step stores anything."""
        if self.skip_tensor:
            return (leaf("load", Slot(NORM, "float64", TENSOR)) < math.inf).node
        return (leaf("arg", Option.SKIP) == 0).node if self.skip else const(True)

    def factor(self, grad: Node, measured: Node) -> Expr | None:
        """The scalar that multiplies a gradient, if there is one. Its own norm is clipped last."""
        common = self._common_factor(measured)
        if not self.clip_tensor:
            return common
        norm = sqrt(Expr(node("sumsq", grad, attr=Axes())))
        if common is None:
            return _clip_factor(Option.MAX_TENSOR_NORM, norm)
        return common * _clip_factor(Option.MAX_TENSOR_NORM, norm * common)

    def _common_factor(self, grad: Node) -> Expr | None:
        scale = leaf("arg", Option.LOSS_SCALE)
        if not self.clip:
            return 1 / scale if self.unscale else None
        norm = sqrt(Expr(squares(grad, SQUARES)))
        if self.unscale:
            norm = norm / scale
        clip = _clip_factor(Option.MAX_GRAD_NORM, norm)
        return clip / scale if self.unscale else clip


def _clip_factor(limit: Option, norm: Expr) -> Expr:
    return minimum(leaf("arg", limit) / (norm + 1e-6), 1.0)


def squares(grad: Node, name: Total) -> Node:
    """The sum of the squares of all the gradients in a scope."""
    return node("total", node("sumsq", grad, attr=Axes()), attr=name)


def statistics(grad: Node) -> list[Node]:
    """The totals from which a step gets its norm, and learns whether to skip."""
    if grad.attr.dtype != "float64":  # narrower types cannot overflow a float64 sum of squares
        return [squares(grad, SQUARES), squares(grad, FINITE)]
    zeros = node("sum", node("sub", grad, grad), attr=Axes())
    return [squares(grad, SQUARES), node("total", zeros, attr=FINITE)]


@has_plain_form
def group_grad_norm() -> Expr:
    """The norm of all the gradients in the parameter's group, as the rule receives them."""
    return leaf("arg", Option.GROUP_NORM)
