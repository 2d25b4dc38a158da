"""A sweep over a head's logits as one autograd node, which all the reductions of those logits share."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfuse.bridge.tensors import private, products
from stepfuse.lang.formula import Formula
from stepfuse.nn.function import fill
from stepfuse.nn.head import embedding
from stepfuse.nn.head.source import Status
from stepfuse.nn.head.sweep import Gradients, Sums, Sweep
from stepfuse.nn.layers import labels
from stepfuse.nn.layers.replay import gradients_of
from stepfuse.nn.routing import is_eager

_SCALED = Formula(lambda x, factor: x * factor)


class Shares(NamedTuple):
    """A token's loss is `logsum * sums.logsum - picked * sums.picked - total * sums.total`."""

    logsum: Tensor
    picked: Tensor
    total: Tensor | None = None

    def losses(self, sums: Sums) -> Tensor:
        losses = self.logsum * sums.logsum - self.picked * sums.picked
        losses = losses if self.total is None else losses - self.total * sums.total
        return losses.where(self.logsum != 0, 0.0)

    def times(self, upstream: Tensor | float) -> Sums:
        """The gradients of the sums, from that of the losses."""
        total = None if self.total is None else self.total * -upstream
        return Sums(self.logsum * upstream, self.picked * -upstream, total)


def read_labels(
    target: Tensor, words: int, weight: Tensor | None, ignore_index: int, reduction: str, smoothing: float
) -> tuple[Tensor, Shares, Tensor | float]:
    """`cross_entropy`'s arguments, as each token's word or -1, its shares, and a term to add to the loss.

    That term is the NaN of a mean over no tokens, whose gradients are zero.
    """
    kept, hit = labels.counted(target, words, weight, ignore_index, torch.float64)
    each = kept.double()
    term: Tensor | float = 0.0
    if reduction == "mean":
        divisor = hit.sum()
        each, term = each * divisor.reciprocal().where(divisor != 0, 0.0), 0 / divisor
    picked = hit * each
    if not smoothing:
        return target.where(kept, -1), Shares(picked, picked), term
    picked, total = picked * (1 - smoothing), each * (smoothing / words)
    mass = words if weight is None else weight.sum(dtype=torch.float64)
    return target.where(kept, -1), Shares(picked + total * mass, picked, total), term


class _HeadLoss(torch.autograd.Function):
    """Gives the `Sums`.

    If `is_early`, the losses' gradients are taken in forward, while the logits exist, which makes three
    products in all. They serve once, if the losses alone get a gradient. Otherwise backward makes the logits
    again, by a fourth product.
    """

    @staticmethod
    def forward(
        ctx: Any, sweep: Sweep, shares: Shares | None, is_early: bool, status: Status, *tensors: Any
    ) -> tuple[Any, ...]:
        ctx.sweep, ctx.shares, ctx.status = sweep, shares, status
        upstream = shares.times(1.0) if is_early and shares else None
        sums, grads = sweep.forward(tensors, upstream, ctx.needs_input_grad[4:] if upstream else (False,) * 3)
        ctx.grads = grads if upstream else None
        sums = Sums(*(None if vector is None else vector.clone() for vector in sums))  # they were views
        ctx.save_for_backward(*tensors, sums.logsum, sums.expected, sums.top)
        ctx.mark_non_differentiable(*(vector for vector in (sums.top, sums.best) if vector is not None))
        ctx.set_materialize_grads(False)
        losses = None if shares is None else shares.losses(sums)
        return tuple(sums._replace(losses=losses, loss=None if losses is None else losses.sum()))

    @staticmethod
    @private.untraced_once_imported
    def backward(ctx: Any, *of_sums: Any) -> tuple[Any, ...]:
        *tensors, logsum, expected, top = ctx.saved_tensors
        wanted, early, ctx.grads = ctx.needs_input_grad[4:], ctx.grads, None
        *others, of_losses, of_sum = of_sums
        given = [grad for grad in of_sums if grad is not None]
        if not given:
            return (None,) * 7
        if of_sum is not None or of_losses is not None:
            ctx.status.has_other_terms = len(given) > 1 or (of_sum is None and any(wanted[1:]))
        is_plain = torch.is_grad_enabled() or not is_eager(*given)
        # A token's own factor can be applied afterwards to its hidden state's gradient, and to no other.
        factor = of_sum if of_losses is None or any(wanted[1:]) else of_losses[:, None]
        if early is not None and factor is not None and len(given) == 1 and not is_plain:
            return None, None, None, None, *_delivered(early, tensors, factor)
        del early
        upstream = Sums(*others)
        for grad in (of_sum, of_losses):
            if grad is not None:
                upstream = Sums(*map(added, upstream, ctx.shares.times(grad)))
        if is_plain:
            ctx.status.tell(False, "all its logits were computed, for a second or batched derivative")
            weighed = functools.partial(_weighed, ctx.sweep, [grad is not None for grad in upstream])
            stacked = torch.stack([grad for grad in upstream if grad is not None])
            return None, None, None, None, *gradients_of(weighed, tensors, stacked, wanted)
        zeros = torch.zeros_like(logsum)
        upstream = Sums(added(zeros, upstream.logsum), added(zeros, upstream.picked), *upstream[2:])
        grads = ctx.sweep.backward(tensors, Sums(logsum, None, None, expected, top), upstream, wanted)
        return None, None, None, None, *_delivered(grads, tensors, None)


def added(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def _weighed(sweep: Sweep, wanted: Sequence[bool], *tensors: Any) -> Tensor:
    """The wanted sums by torch's operators, for derivatives that a sweep cannot give."""
    logits = sweep.plain(*tensors)
    picked = logits.gather(1, sweep.target.clamp(min=0)[:, None])[:, 0].where(sweep.target >= 0, 0.0)
    total = (logits if sweep.class_weights is None else logits * sweep.class_weights).sum(1)
    sums = logits.logsumexp(1), picked, total, (logits.softmax(1) * logits).sum(1)
    return torch.stack([vector for vector, is_wanted in zip(sums, wanted) if is_wanted]).double()


def _delivered(grads: Gradients, tensors: Sequence[Any], factor: Tensor | None) -> Gradients:
    """The gradients times the factor, each in its tensor's type. That takes one pass over each at most."""
    if factor is not None and factor.is_cpu and factor.ndim == 0 and factor == 1:
        factor = None
    for index, (grad, tensor) in enumerate(zip(grads, tensors)):
        if grad is not None and factor is None:
            grads[index] = products.converted(grad, tensor.dtype)
        elif grad is not None and factor is not None:  # torch's product would round the factor to 16 bits
            scaled = (
                grad if grad.dtype == tensor.dtype else products.empty(grad.shape, tensor.dtype, grad.device)
            )
            wide = factor.to(torch.promote_types(grad.dtype, torch.float32))
            fill(_SCALED, {"x": grad, "factor": wide}, (scaled,))
            grads[index] = scaled
    if grads[1] is not None and embedding.hand_over(id(tensors[1]), grads[1]):
        grads[1] = None
    return grads


def run(
    sweep: Sweep,
    tensors: Sequence[Any],
    shares: Shares | None = None,
    is_summed: bool = False,
    status: Status | None = None,
) -> Sums:
    """Sweeps the logits of a matrix of hidden states, a weight and a bias.

    `is_summed` says that the caller expects a gradient for the sum of the losses, and for nothing else.
    """
    status, (hidden, *parameters) = status or Status(), tensors
    is_frozen = not any(tensor is not None and tensor.requires_grad for tensor in parameters)
    is_early = (
        torch.is_grad_enabled()
        and (hidden.requires_grad if is_frozen else is_summed)
        and not status.has_other_terms
        # float16 gradients would underflow without the loss scale, which only backward knows.
        and products.working_dtype(sweep.dtype, hidden.device) is not torch.float16
    )
    return Sums(*_HeadLoss.apply(sweep, shares, is_early, status, *tensors))
