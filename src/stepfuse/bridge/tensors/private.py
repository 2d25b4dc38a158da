"""The names of torch's that are not public. A later torch may drop any, so none is needed for a plain step.

tests/test_private_names.py checks each name here and in the other `private_*.py` files. A guard whose name
is gone gives the answer that leaves the work to torch. Nothing here imports Dynamo with the module.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

# If an optimizer has this attribute, a GradScaler leaves unscaling and skipping to it.
UNSCALES_ITSELF = "_step_supports_amp_scaling"
_SMALLEST_SHARED = 1 << 16  # bytes


def untraced(function: Function) -> Function:
    """Keeps Dynamo out of a function: a call to it ends the graph."""
    # The public decorator imports Dynamo at once. This one waits for the first call.
    return getattr(torch, "_disable_dynamo", torch.compiler.disable)(function)


def untraced_once_imported(function: Function) -> Function:
    """`untraced`, without the second that it takes to import Dynamo where nothing else has.

    Dynamo compiles every Python frame that a compiled function reaches, even through `backward()`, and would
    turn our tables of addresses into tensors.
    """
    disabled, is_tracing = untraced(function), torch.compiler.is_dynamo_compiling

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        # Outside a compiled function nothing is watching the frames, and `disabled` would only cost time.
        return disabled(*args) if is_tracing() or _frame_callback() is not None else function(*args)

    return call  # type: ignore[return-value]


def native_library() -> ctypes.CDLL:
    """torch's own shared library, with those that it has loaded."""
    return ctypes.CDLL(torch._C.__file__)


def _find_offset(samples: list[tuple[int, int]], size: int) -> int:
    """The first offset at which each (address, word) sample holds its word."""
    offsets = range(0, size - 7, 8)
    return next(o for o in offsets if all(ctypes.c_uint64.from_address(a + o).value == w for a, w in samples))


def _key_bits(*names: str) -> int:
    keys = [torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr() for name in names]
    return functools.reduce(int.__or__, keys)


def tensor_layout() -> list[int]:
    """Probes sample tensors, and raises if it finds nothing.

    It gives the offsets of a Python tensor's type and of its C++ object, that of the dispatch keys in there,
    the keys that no plain tensor has, and the key that every dense one has.
    """
    plain = torch.ones(2, device="cpu")
    samples = [plain, plain._neg_view(), torch.empty(2, device="meta"), torch.nn.Parameter(plain)]
    keys = [(t._cdata, torch._C._dispatch_keys(t).raw_repr()) for t in samples]
    usual = _key_bits("CPU", "CUDA", "AutogradCPU", "ADInplaceOrView", "AutocastCPU", "AutocastCUDA")
    return [
        _find_offset([(id(t), id(type(t))) for t in samples], object.__basicsize__),
        _find_offset([(id(t), t._cdata) for t in samples], torch._C.TensorBase.__basicsize__),
        _find_offset(keys, 256),  # the keys end the C++ object, which is smaller than this
        ~usual,
        _key_bits("CPU") & _key_bits("CUDA"),
    ]


def _cannot_tell() -> bool:
    return True


def _lacks_memory(tensor: Tensor) -> bool:
    """The slower, public way to find a tensor that wraps another or stands for zeros."""
    try:
        return tensor.numel() > 0 and not tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return True


_transforms = getattr(torch._C, "_functorch", None)
_is_zero_tensor = getattr(Tensor, "_is_zerotensor", _lacks_memory)
_is_functional = getattr(torch, "_is_functional_tensor", _lacks_memory)
_is_transformed = getattr(_transforms, "is_functorch_wrapped_tensor", _lacks_memory)
_is_batched = getattr(_transforms, "is_legacy_batchedtensor", _lacks_memory)
has_dispatch_mode = getattr(torch._C, "_len_torch_dispatch_stack", _cannot_tell)
has_transform = getattr(torch._C, "_are_functorch_transforms_active", _cannot_tell)
is_jit_tracing = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)
# The driver's handle of a device's current stream. The public way builds a Stream, and takes microseconds.
raw_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream
)


def has_forward_mode() -> bool:
    """Whether tensors may carry tangents."""
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is ordinary strided memory. Its negative or conjugate bit may be set."""
    return (
        tensor.layout is torch.strided
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or _is_zero_tensor(tensor))
        and not (_is_functional(tensor) or _is_transformed(tensor) or _is_batched(tensor))
    )


def unwrapped_by_schedulers(step: Function) -> Function:
    """Keeps off the wrapper that schedulers put round `step`, which Dynamo cannot trace."""
    vars(step)["_wrapped_by_lr_sched"] = True
    return step


# That wrapper sets this attribute of the optimizer. Without it schedulers warn of the order of calls.
HAS_STEPPED = "_opt_called"


def identity(tensor: Tensor) -> int:
    """A number that changes when `torch.utils.swap_tensors` gives the tensor other contents."""
    return tensor._cdata


def reattach_accumulate_hooks(param: Tensor) -> None:
    """Makes autograd call a parameter's hooks again. A swap leaves them listed, but never called."""
    param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks


def put_accumulate_hook_first(param: Tensor, hook: object) -> None:
    """Makes autograd call one of a parameter's hooks before the others."""
    hooks: Any = param._post_accumulate_grad_hooks
    for key in [key for key in hooks if hooks[key] is not hook]:
        hooks[key] = hooks.pop(key)  # autograd does not see `move_to_end`


def after_backward(callback: Callable[[], None]) -> None:
    """Runs a function when the backward pass that is running ends, unless that raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_shared(tensors: list[Tensor]) -> list[bool]:
    """For each tensor, whether one that is not listed has the same memory."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    listed = Counter(map(id, storages))  # torch also counts the storage's own object as a user
    return [torch._C._storage_Use_Count(own._cdata) > listed[id(own)] + 1 for own in storages]


def marks(tensors: list[Tensor]) -> list[tuple[int, int]]:
    """For each tensor, a value that changes when it is written in place or given other memory."""
    return [(tensor._version, tensor.data_ptr()) for tensor in tensors]


def aliases(operator: Any) -> dict[str, Any]:
    """For each of an operator's arguments, None if it is only read, and else whether it `is_write`."""
    return {argument.name: argument.alias_info for argument in operator._schema.arguments}


def outside_inference_mode() -> Any:
    """`torch.inference_mode(False)`, as one native object, which Ctrl-C cannot leave half entered."""
    return getattr(torch._C, "_InferenceMode", torch.inference_mode)(False)


def version(tensor: Tensor) -> object:
    """A value that changes when the tensor is written in place. If torch has none, it always differs."""
    return getattr(tensor, "_version", object())


def share_until_written(source: Any, copy: Any) -> None:
    """Frees the memory of a tensor that `torch.load` has read, by pointing it at an equal copy.

    They stay independent: torch parts them again when either is written, or gives its address.
    """
    if not (type(source) is type(copy) is Tensor and source is not copy and hasattr(torch, "_lazy_clone")):
        return
    if not (source.is_cpu and copy.is_cpu and is_plain(source) and source.nbytes >= _SMALLEST_SHARED):
        return
    is_alike = (source.dtype, source.shape, source.stride()) == (copy.dtype, copy.shape, copy.stride())
    storage = source.untyped_storage()
    users = getattr(torch._C, "_storage_Use_Count", lambda _: math.inf)(storage._cdata)
    is_alone = users <= 2 and not source.requires_grad and not source.is_inference()  # it, and `storage`
    # Tensors that torch allocates can be resized, and those that it reads cannot.
    if is_alike and is_alone and not storage.resizable() and copy.untyped_storage().resizable():
        # The first call fails unless the memory is torch's own, and not a file's or another library's.
        with contextlib.suppress(RuntimeError):
            torch._lazy_clone(source)
            source.data = torch._lazy_clone(copy)


def has_entries(sparse: Tensor) -> bool:
    """Whether a sparse tensor lists any element."""
    return sparse._nnz() > 0 if hasattr(sparse, "_nnz") else sparse.coalesce().values().numel() > 0


def onednn_linear() -> Callable[..., Tensor] | None:
    """oneDNN's linear layer on ordinary tensors. torch's own float32 products never use that library."""
    return getattr(torch.ops.mkldnn, "_linear_pointwise", None)


def onednn_has_bfloat16() -> bool:
    """Whether torch hands bfloat16 products to oneDNN here. If it cannot tell, they are left as they are."""
    return bool(getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", torch.backends.mkldnn.is_available)())


def has_fused_attention(*args: Any, **options: Any) -> bool:
    """Whether `scaled_dot_product_attention` would run torch's fused kernel on these arguments."""
    choose = getattr(torch, "_fused_sdp_choice", None)
    return (
        choose is not None and choose(*args, **options) == torch.nn.attention.SDPBackend.FLASH_ATTENTION.value
    )


def backward_pass() -> int:
    """A number for the backward pass that is running, or -1."""
    return getattr(torch._C, "_current_graph_task_id", lambda: -1)()


def will_run(node: Any) -> bool:
    """Whether the backward pass that is running visits this node."""
    return torch._C._will_engine_execute_node(node)


_frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
_frame_callback = getattr(_frames, "get_eval_frame_callback", lambda: sys.modules.get("torch._dynamo"))


def is_in_compiled_code() -> bool:
    """Whether Dynamo is tracing, or is watching for frames to trace, as it does after a graph break."""
    return torch.compiler.is_dynamo_compiling() or _frame_callback() is not None


def is_intercepted() -> bool:
    """Whether a compiler, a tracer, a transform or forward mode may need to see what happens to tensors."""
    return bool(
        _frame_callback() is not None
        or has_dispatch_mode()
        or has_transform()
        or is_jit_tracing()
        or has_forward_mode()
    )


def unchecked_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the microseconds that it spends on `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


# The method by which `DataParallel` copies a module, with its `__dict__`, for another device.
REPLICATE = "_replicate_for_data_parallel"
without_subclass_dispatch = torch._C.DisableTorchFunctionSubclass
_OUTPUT_HOOKS = ("_forward_hooks", "_backward_hooks", "_backward_pre_hooks")


def watches_output(module: torch.nn.Module) -> bool:
    """Whether any hook will be handed what this module returns."""
    shared = torch.nn.modules.module
    return any(
        getattr(module, name, True) or getattr(shared, f"_global{name}", True) for name in _OUTPUT_HOOKS
    )


def saved_tensor_hooks() -> object:
    """The hooks that would pack a tensor that autograd saved now, or None. If unknown, they always differ."""
    return getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: object())(False)


def hollow_tensor(kind: type[Any], shape: Iterable[int], **options: Any) -> Any:
    """An instance of a tensor subclass that has a shape, a type and a device, but no memory."""
    tensor = Tensor._make_wrapper_subclass(kind, tuple(shape), **options)
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # or native code, such as `to_dlpack`, would crash
    return tensor


def hollow_like(kind: type[Any], like: Tensor, device: torch.device) -> Any:
    """One with a meta tensor's layout. It must answer `prim.device` itself, and autocast sees it there."""
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, f"Autocast{device.type.upper()}"))
    layout = {"strides": like.stride(), "storage_offset": like.storage_offset(), "dtype": like.dtype}
    return hollow_tensor(
        kind, like.shape, **layout, device="meta", dispatch_device=True, _extra_dispatch_keys=keys
    )


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raises on a CPU. On a GPU it is a device-side assertion, for which the host does not wait."""
    torch._assert_async(condition, message)
