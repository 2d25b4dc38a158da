"""Chooses, at each call of a layer, between its compiled formula and torch's kernel."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from stepfuse import backends
from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.lang.formula import Formula
from stepfuse.nn.function import evaluate
from stepfuse.nn.fused import FLOATS, PLAIN, accepts

# On a GPU, kernels of fewer elements than this end sooner than the host can launch them.
LARGE_FOR_GPU = 1 << 22


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary float tensors on one device, in code that nothing traces or transforms."""
    if is_dynamo_compiling() or private.is_jit_tracing() or private.has_transform():
        return False
    given = [tensor for tensor in tensors if tensor is not None]
    return all(
        type(tensor) in PLAIN
        and tensor.dtype in FLOATS
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.device == given[0].device
        and private.is_plain(tensor)
        for tensor in given
    )


@functools.cache
def has_kernels(device: torch.device) -> bool:
    """Whether Triton works on a GPU. If not, torch's layers are better than our eager back end."""
    return backends.choose(str(device), TORCH) == "triton"


class Route:
    """A layer's formula, and the sizes from which it runs in place of torch's kernel.

    Args:
        decisive: Whether it wins by enough to pay for a copy: of the result into the input, or of an input
            that has gaps between its elements.
        saves_outputs: Whether its gradient is computed from its output, if from anything.
        cuda: Elements, on a GPU. A layer that torch has one kernel for is best left to that.
        sizes: Elements per thread on a CPU, by dtype. torch is as fast for a dtype that is left out.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        decisive: bool = False,
        saves_outputs: bool = False,
        cuda: float = math.inf,
        **sizes: int,
    ) -> None:
        self._formula = Formula(function, spread_numbers=True, saves_outputs=saves_outputs, quick=True)
        self._decisive, self._cuda = decisive, cuda
        self._sizes = {getattr(torch, name): size for name, size in sizes.items()}
        self._smallest = min([cuda, *sizes.values()])
        # The environment is read once: that alone would add a fifth to a small layer's time.
        self.forced = bool(backends.forced())

    def takes(self, input: Tensor, inplace: bool = False) -> bool:
        """Whether to run the formula. Tracers get torch's operator, and with it no guard on the size."""
        if (
            (self._smallest == math.inf and not self.forced)
            or is_dynamo_compiling()
            or type(input) not in PLAIN
        ):
            return False
        if private.is_jit_tracing() or (input.numel() < self._smallest and not self.forced):
            return False
        if not (input.dtype in FLOATS and accepts([input])) or private.has_transform():
            return False
        if input.is_cuda:
            return self.forced or (input.numel() >= self._cuda and has_kernels(input.device))
        return self.forced or (
            input.dtype in self._sizes
            and input.numel() >= self._sizes[input.dtype] * torch.get_num_threads()
            and (self._decisive or (not inplace and torch.ops.aten.is_non_overlapping_and_dense(input)))
        )

    def run(self, x: Tensor, dtype: torch.dtype | None = None, **others: Any) -> Tensor:
        return evaluate(self._formula, {"x": x, **others}, dtype)

    def activate(self, x: Tensor, inplace: bool) -> Tensor:
        """The formula of `x` alone. `copy_` refuses what torch's in-place operators refuse."""
        if not inplace:
            return self.run(x)
        # The gradient needs the values that are about to be overwritten.
        return x.copy_(self.run(x.clone() if x.requires_grad and torch.is_grad_enabled() else x))


class Scriptable:
    """Lets `torch.jit.script` compile a layer as the torch class that it extends."""

    forward: Callable[..., Any]

    def __prepare_scriptable__(self) -> Any:
        bases = type(self).__mro__
        position = bases.index(Scriptable)
        if type(self).forward is not vars(bases[position - 1])["forward"]:
            return self  # a user's subclass with a forward of its own
        twin: Any = object.__new__(bases[position + 1])
        twin.__dict__.update(self.__dict__)
        return twin
