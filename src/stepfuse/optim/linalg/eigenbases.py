"""SOAP's library calls: a Gram matrix and its eigenbasis for each axis of a tensor.

A tensor's square matrices lie one after another in a single vector, so one rule serves any number of axes.
Bases are kept transposed, which is the layout that torch's decompositions return.

A Gram matrix of low rank leaves part of its basis to rounding errors, and that part steers later updates. So
Gram matrices and bases are computed for one tensor at a time, by the operators that pytorch-optimizer uses.
They then have its bits, whichever tensors share a stack or a rank.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stepfuse.bridge.tensors import products
from stepfuse.lang.calls import never_writes


class Axes(NamedTuple):
    """Which axes a tensor is preconditioned along."""

    longest: int  # a longer axis is left alone
    merged: bool  # neighbouring axes count as one, up to that length
    channels_last: bool  # of four axes, the last goes second before they are merged

    def moves_channels(self, ndim: int) -> bool:
        return self.merged and self.channels_last and ndim == 4

    def lengths(self, shape: Sequence[int]) -> list[int]:
        """The length of each axis, after merging."""
        if not self.merged:
            return list(shape)
        if self.moves_channels(len(shape)):
            shape = [shape[axis] for axis in (0, 3, 1, 2)]
        lengths = list(shape[:1])
        for length in shape[1:]:
            if lengths[-1] * length <= self.longest:
                lengths[-1] *= length
            else:
                lengths.append(length)
        return lengths

    def packed_size(self, shape: Sequence[int]) -> int:
        return sum(length**2 for length in self.lengths(shape) if length <= self.longest)


def _merged(stack: Tensor, axes: Axes) -> Tensor:
    lengths = axes.lengths(stack.shape[1:])
    moved = stack.movedim(4, 2) if axes.moves_channels(stack.ndim - 1) else stack
    return moved.reshape(len(stack), *lengths)


def _unmerged(stack: Tensor, like: Tensor, axes: Axes) -> Tensor:
    if axes.moves_channels(like.ndim - 1):
        return stack.reshape(like.movedim(4, 2).shape).movedim(2, 4)
    return stack.reshape(like.shape)


def _squares(packed: Tensor, lengths: Sequence[int], axes: Axes) -> Iterator[Tensor | None]:
    """For each axis a view of its stack of matrices, or None if it is left alone."""
    start = 0
    for length in lengths:
        if length > axes.longest:
            yield None
        else:
            yield packed[:, start : start + length**2].view(len(packed), length, length)
            start += length**2


def _product(lefts: Tensor, rights: Tensor) -> Tensor:
    """`lefts @ rights`, by the library that suits this processor."""
    if not products.is_for_onednn(lefts[0], rights[0]):
        return lefts @ rights
    results = [products.product(left, right) for left, right in zip(lefts, rights)]
    return results[0][None] if len(results) == 1 else torch.stack(results)


@never_writes
def rotated(stack: Tensor, bases: Tensor, axes: Axes, back: bool = False) -> Tensor:
    """Tensors in their eigenbases, or back from there."""
    x = _merged(stack, axes)
    lengths = x.shape[1:]
    for axis, basis in enumerate(_squares(bases, lengths, axes)):
        # Each turn sends the first axis to the end.
        x = x.reshape(len(x), lengths[axis], math.prod(lengths[:axis] + lengths[axis + 1 :])).mT
        if basis is not None:
            x = _product(x, basis if back else basis.mT)
    return _unmerged(x if bases.numel() else x.clone(), stack, axes)


@never_writes
def accumulated(grams: Tensor, grads: Tensor, beta: float, axes: Axes) -> Tensor:
    """The moving averages of the Gram matrices, after one more gradient."""
    grads, result = _merged(grads, axes), torch.empty_like(grams)
    lengths = grads.shape[1:]
    for axis, (olds, news) in enumerate(zip(_squares(grams, lengths, axes), _squares(result, lengths, axes))):
        if olds is None or news is None:
            continue
        rest = math.prod(lengths[:axis] + lengths[axis + 1 :])
        lefts = grads.movedim(axis + 1, 1).reshape(len(grads), lengths[axis], rest)
        rights = grads.movedim(axis + 1, -1).reshape(len(grads), rest, lengths[axis])
        for old, new, left, right in zip(olds, news, lefts, rights):
            torch.lerp(old, torch.mm(left, right), 1 - beta, out=new)
    return result


def _eigenvectors(gram: Tensor) -> Tensor:
    """As columns, from the largest eigenvalue down."""
    # As in any optimizer, such a gradient spoils the weights and raises nothing.
    if not gram.isfinite().all():
        return torch.full_like(gram, math.nan)
    gram.diagonal().add_(1e-30)
    try:
        return torch.linalg.eigh(gram)[1].flip(1)
    except torch.linalg.LinAlgError:
        return torch.linalg.eigh(gram.double())[1].flip(1)


def eigenbases(grams: Tensor, like: Tensor, axes: Axes) -> Tensor:
    """The exact eigenbases, for tensors shaped as `like`."""
    for stack in _squares(grams, axes.lengths(like.shape[1:]), axes):
        for gram in () if stack is None else stack:
            gram.copy_(_eigenvectors(gram.clone()).T)
    return grams


def refreshed(grams: Tensor, bases: Tensor, squares: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    """The bases after one power iteration, sorted by eigenvalue, and the second moments in that order."""
    moments = _merged(squares, axes)
    lengths = moments.shape[1:]
    stacks = zip(_squares(grams, lengths, axes), _squares(bases, lengths, axes))
    for axis, (gram_stack, basis_stack) in enumerate(stacks):
        if gram_stack is None or basis_stack is None:
            continue
        for gram, basis, moment in zip(gram_stack, basis_stack, moments):
            product = gram @ basis.T
            order = (basis.T * product).sum(0).argsort(descending=True)
            moment.copy_(moment.index_select(axis, order))
            basis.copy_(torch.linalg.qr(product.index_select(1, order).float())[0].T)
    return bases, _unmerged(moments, squares, axes)
