"""Muon's library call: the Newton-Schulz iteration, on a stack of matrices in bfloat16."""

import torch
from torch import Tensor

from stepfuse.bridge.tensors import products

# With fewer multiplications in a product, a matrix is quick either way, and keeps torch's own bits.
_FEWEST_TO_WIDEN = 1 << 19
# From here on, one matrix keeps a CPU busy, so it takes the plain products that torch's Muon does.
_FEWEST_ALONE = 1 << 24


def _iterated(x: Tensor, a: float, b: float, c: float, steps: int) -> Tensor:
    def rounded(product: Tensor) -> Tensor:
        return product if product.dtype is torch.bfloat16 else product.copy_(product.bfloat16())

    if x.ndim == 3 and x.is_cpu and x.shape[1] ** 2 * x.shape[2] >= _FEWEST_ALONE:
        for matrix in x:
            matrix.copy_(_iterated(matrix, a, b, c, steps))
        return x
    add_product = torch.baddbmm if x.ndim == 3 else torch.addmm
    for _ in range(steps):
        gram = rounded(x @ x.mT)
        polynomial = rounded(add_product(gram, gram, gram, beta=b, alpha=c))
        # A GPU multiplies in either layout, so a tall matrix stays as it lies, and is never transposed.
        x = rounded(add_product(x, polynomial, x, beta=a, out=None if x.is_cpu else torch.empty_like(x)))
    return x


def orthogonalized(stack: Tensor, a: float, b: float, c: float, steps: int, eps: float) -> Tensor:
    """The quintic iteration, on whichever side has the smaller Gram matrix. Later axes count as columns.

    A bfloat16 product is added up in float32 and then rounded, so a rounded float32 product stands in for it.
    """
    matrices = stack.flatten(2)
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x /= x.norm(dim=(1, 2), keepdim=True).clamp(min=eps)
    rows, columns = x.shape[1:]
    if rows * rows * columns >= _FEWEST_TO_WIDEN and products.is_widened(x.dtype, x.device):
        x.copy_(_iterated(x.float(), a, b, c, int(steps)))
    else:
        x = _iterated(x, a, b, c, int(steps))
    return (x.mT if tall else x).reshape(stack.shape)
