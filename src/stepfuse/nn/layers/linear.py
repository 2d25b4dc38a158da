"""The linear layer, with its three products taken as `products.py` chooses."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.products import converted, product, working_dtype
from stepfuse.nn.fused import PLAIN
from stepfuse.nn.routing import is_eager

# Multiplications. Below this, the time that an autograd function takes would show. torch's float32 products
# are far quicker than the 16-bit ones that we widen, so they need eight times as many.
_FEWEST = 1 << 21


def is_ours(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary CPU tensors, and no FLOP counter or tracer watches their operators."""
    return is_eager(*tensors) and not private.is_intercepted() and all(t is None or t.is_cpu for t in tensors)


def product_dtype(input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """The type of `linear(input, weight, bias)`, or None unless these are the usual arguments."""
    if not is_eager(input, weight, bias) or private.has_forward_mode():
        return None
    if weight.ndim != 2 or input.shape[-1:] != weight.shape[1:] or not (input.numel() and weight.numel()):
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    dtypes = {tensor.dtype for tensor in (input, weight, bias) if tensor is not None}
    if torch.is_autocast_enabled(input.device.type) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(input.device.type)
    return input.dtype if len(dtypes) == 1 else None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, shape: torch.Size) -> Tensor:
        wants_input, wants_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(input if wants_weight else None, weight if wants_input else None)
        ctx.is_transposed = not weight.is_contiguous()
        working = working_dtype(input.dtype, input.device)
        bias = None if bias is None else bias.to(working)
        result = product(converted(input, working), converted(weight, working).t(), bias)
        # Autograd must not take it for a view: an in-place operator would then drop its hooks.
        return converted(result, input.dtype).view(*shape, -1).detach()

    @staticmethod
    @private.untraced_once_imported
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        dtype = grad.dtype
        if torch.is_grad_enabled() or not is_ours(grad):  # a second derivative, or a batch of gradients
            convert, multiply, working = Tensor.to, torch.mm, dtype
        else:
            convert, multiply, working = converted, product, working_dtype(dtype, grad.device)  # type: ignore[assignment]
        grad = convert(grad.reshape(-1, grad.shape[-1]), working)
        for_input = for_weight = None
        if weight is not None:
            for_input = convert(multiply(grad, convert(weight, working)), dtype)
        if input is not None:
            # Laid out as the weight is, or autograd would copy it.
            input = convert(input, working)
            for_weight = multiply(input.t(), grad).t() if ctx.is_transposed else multiply(grad.t(), input)
            for_weight = convert(for_weight, dtype)
        return for_input, for_weight, grad.sum(0).to(dtype) if ctx.needs_input_grad[2] else None, None


def _pays(input: Tensor, weight: Tensor) -> bool:
    """It is asked first, and is quick, since most small layers and all native bfloat16 ones stay torch's."""
    if is_dynamo_compiling() or private.is_jit_tracing() or not PLAIN.issuperset((type(input), type(weight))):
        return False
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
    work = input.numel() * weight.shape[0] if weight.ndim == 2 else -1
    if work < (8 * _FEWEST if dtype is torch.float32 else _FEWEST):
        return False
    return working_dtype(dtype, input.device) is not torch.bfloat16  # torch's are near the processor's limit


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    dtype = product_dtype(input, weight, bias) if _pays(input, weight) and is_ours(input, weight) else None
    if dtype is None:
        return functional.linear(input, weight, bias)
    rows = input.reshape(-1, input.shape[-1]).to(dtype)
    return _Linear.apply(rows, weight.to(dtype), None if bias is None else bias.to(dtype), input.shape[:-1])


def addmm(*args: Any, **options: Any) -> Tensor:
    """`bias + input @ matrix`, which is how GPT-2 writes a linear layer."""
    if len(args) == 3 and not options:
        bias, input, matrix = args
        if is_eager(*args) and (input.ndim, matrix.ndim) == (2, 2) and product_dtype(input, matrix.t(), bias):
            return linear(input, matrix.t(), bias)
    return torch.addmm(*args, **options)
