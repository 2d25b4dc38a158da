"""Matrix products on the CPU, each by the library and in the type that suit this processor.

The choice follows from the processor's features alone. Nothing is timed, so a machine always gives the same
bits, and none of torch's settings is changed.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stepfuse.backends.llvm import jit
from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.pages import TEMPORARY, advise_huge

_FEWEST_FOR_ONEDNN = 1 << 22  # multiplications; it takes longer than MKL to start


class Processor(NamedTuple):
    native_bfloat16: bool  # without such instructions, torch's products are 10 to 100 times slower
    prefers_onednn: bool  # MKL leaves AVX-512 unused on AMD's processors
    has_pairs: bool  # our own kernels may use AVX-512's products of bfloat16 pairs
    is_zen: bool = False  # there our attention is faster than torch's, with or without AVX-512


@functools.cache
def processor() -> Processor:
    host = jit.host()
    features = set(host.features.split(","))
    # LLVM does not list an Arm processor's bfloat16 instructions on every system. oneDNN knows of them.
    is_arm = host.triple.startswith(("aarch64", "arm64"))
    return Processor(
        native_bfloat16=private.onednn_has_bfloat16()
        if is_arm
        else bool(features & {"+avx512bf16", "+amx-bf16"}),
        prefers_onednn={"+sse4a", "+avx512f"} <= features and private.onednn_linear() is not None,
        has_pairs="+avx512bf16" in features,
        is_zen={"+sse4a", "+avx2"} <= features,
    )


def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def working_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The type in which tensors of `dtype` are multiplied."""
    if device.type != "cpu" or (dtype is torch.bfloat16 and processor().native_bfloat16 and _has_onednn()):
        return dtype
    return torch.promote_types(dtype, torch.float32)


def is_widened(dtype: torch.dtype, device: torch.device | str) -> bool:
    """Whether tensors of `dtype` are multiplied as wider copies, for want of instructions."""
    return working_dtype(dtype, torch.device(device)) != dtype


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return advise_huge(torch.empty(shape, dtype=dtype, device=device), TEMPORARY)


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, with fewer page faults."""
    if tensor.dtype == dtype:
        return tensor
    return advise_huge(torch.empty_like(tensor, dtype=dtype), TEMPORARY).copy_(tensor)


def is_for_onednn(a: Tensor, b: Tensor) -> bool:
    # A FLOP counter, or any other dispatch mode, knows only torch's usual operators.
    is_large = a.numel() * b.shape[1] >= _FEWEST_FOR_ONEDNN and not private.has_dispatch_mode()
    return is_large and a.dtype is torch.float32 and a.is_cpu and processor().prefers_onednn and _has_onednn()


def _by_onednn(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    # It reads `b` in either order, but is not safe with gaps, and would be very slow.
    weight = b.t() if b.is_contiguous() else b.t().contiguous()
    linear = private.onednn_linear()
    assert linear is not None
    return linear(a.contiguous(), weight, None if bias is None else bias.contiguous(), "none", [], "")


def product(a: Tensor, b: Tensor, bias: Tensor | None = None, spare: Tensor | None = None) -> Tensor:
    """`a @ b + bias`, outside autograd. The result may be put in `spare`, a vector that is long enough."""
    if is_for_onednn(a, b):
        return _by_onednn(a, b, bias)
    shape = (len(a), b.shape[1])
    out = empty(shape, a.dtype, a.device) if spare is None else spare[: shape[0] * shape[1]].view(shape)
    return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)


def _has_float32_results(a: Tensor) -> bool:
    """Whether torch can give products of this 16-bit tensor in float32. Where it cannot, it raises."""
    if a.dtype is torch.float16:
        return a.is_cuda and not torch.backends.cuda.matmul.allow_fp16_accumulation
    return a.is_cuda and torch.cuda.get_device_capability(a.device) >= (8, 0)


def add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """`total += a @ b`, or `total = a @ b` the first time. The total may be of a wider type."""
    if total.dtype == a.dtype and not is_for_onednn(a, b):
        torch.addmm(total, a, b, beta=0 if first else 1, out=total)
    elif total.dtype is torch.float32 and _has_float32_results(a):
        torch.addmm(total, a, b, total.dtype, beta=0 if first else 1, out=total)
    elif first:
        total.copy_(product(a, b))
    else:
        total.add_(product(a, b).to(total.dtype))
