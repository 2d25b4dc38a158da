"""Dropout that keeps no mask: backward draws the same one again, from the same seed."""

import torch
from torch import Tensor
from torch.nn import functional

from stepfuse.nn.routing import Route, has_kernels, is_eager
from stepfuse.rules import layers

DROPOUT = Route(layers.dropout, saves_outputs=True)


def draw_seed() -> int:
    """A number from torch's CPU generator, which `manual_seed` sets and checkpointing restores."""
    return int(torch.randint(1 << 52, (), device="cpu"))  # a float64 holds it, and a count added to it


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zeroes each element with probability `p`, and divides the rest by `1 - p`. It saves no mask.

    The mask is a hash of each element's index and of one seed from torch's generator. It is not the mask that
    torch would have drawn.

    Example:
        >>> set(dropout(torch.ones(1000), p=0.75).tolist()) == {0.0, 4.0}
        True
    """
    # Neither the size nor a dispatch mode has a say, since a recomputation must find the same mask.
    is_usual = training is True and isinstance(p, float) and 0 < p < 1
    if not (is_usual and is_eager(input) and (input.is_cpu or has_kernels(input.device))):
        return functional.dropout(input, p, training, inplace)
    # A GPU draws its own seed, so that each replay of a CUDA graph has a new mask.
    seed = draw_seed() if input.is_cpu else torch.randint(1 << 52, (), device=input.device)
    result = DROPOUT.run(input, p=p, seed=seed)
    return input.copy_(result) if inplace else result
