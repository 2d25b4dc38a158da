"""The private names of torch's by which a module's call is taken over, and Dynamo's graphs are read."""

import contextlib
import importlib
import re
from collections.abc import Callable
from types import MethodDescriptorType
from typing import Any

import torch
from torch import Tensor, fx, nn

from stepfuse.bridge.tensors.private import saved_tensor_hooks

# Where `Module.compile` puts what answers a module's calls. Copies and pickles leave it out.
CALL = "_compiled_call_impl"
# The method by which `DataParallel` copies a module, with its `__dict__`, for another device.
REPLICATE = "_replicate_for_data_parallel"


def call_with_hooks(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """What calling the module does when it has no `CALL`. It reads `forward` before it runs any hook."""
    return module._call_impl(*args, **kwargs)


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    return bool(torch.nn.modules.module._has_any_global_hook())


def has_function_mode() -> bool:
    """Whether a `TorchFunctionMode` is active, other than the one that sets a default device."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__module__ != "torch.utils._device" for mode in modes)


def modules_within(module: nn.Module) -> list[nn.Module]:
    """The module and its descendants, in a quarter of the time of `modules()`."""
    found = [module]
    for parent in found:  # it grows
        found += [child for child in parent._modules.values() if child is not None]
    return found


def dynamo_settings(changes: dict[str, Any]) -> Any:
    """A context in which Dynamo has these settings."""
    return importlib.import_module("torch._dynamo").config.patch(changes)


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """It runs a graph that Dynamo has made of the function if one fits, and else the function itself."""
    return torch._dynamo.run(function)


def guard_tensor_methods() -> None:
    """Ties the graph that is being made to each method, such as `Tensor.sin`, that its code was handed."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.symbolic_convert import InstructionTranslator

    for source, variable in InstructionTranslator.current_tx().output.variable_tracker_cache.items():
        if isinstance(vars(variable).get("value"), MethodDescriptorType):
            install_guard(source.make_guard(GuardBuilder.ID_MATCH))


def may_be_recomputed() -> bool:
    """Whether this code runs as a checkpoint's does: in an autograd function, or with its saving hooked."""
    is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return is_in_function or saved_tensor_hooks() is not None


def outside_dispatch_modes() -> Any:
    """A context without them. Dynamo gives up for good on code that it meets under one."""
    is_watched = torch._C._len_torch_dispatch_stack()
    return torch.utils._python_dispatch._disable_current_modes() if is_watched else contextlib.nullcontext()


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Whether this is what `torch.compile(module)` returns."""
    return "_orig_mod" in module._modules


def is_fake(value: Any) -> bool:
    """Whether a graph's example stands for an ordinary tensor, and not for a subclass or a transform's."""
    return type(value) is torch._subclasses.FakeTensor and value.layout is torch.strided


def storage_id(example: Tensor) -> int:
    """A number that a tensor shares with its views."""
    return example.untyped_storage()._cdata


def is_higher_order(node: fx.Node) -> bool:
    """Whether the node runs graphs of its own, as a checkpoint or a custom autograd function does."""
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def checkpointed(node: fx.Node) -> fx.GraphModule | None:
    """The graph that this node runs under a checkpoint that recomputes everything, if it is such a node."""
    if not is_higher_order(node) or getattr(node.target, "__name__", "") != "tag_activation_checkpoint":
        return None
    inner = getattr(node.graph.owning_module, node.args[0].target)  # type: ignore[union-attr, arg-type]
    return None if "_checkpoint_context_fn" in inner.meta else inner


def module_path(node: fx.Node) -> str:
    """The name of the module that made this node, within the one that was captured."""
    sources = [source for source, _ in node.meta.get("nn_module_stack", {}).values()]
    sources = [source for source in sources if source.startswith("L['module']")]
    words = re.findall(r"\w+", sources[-1])[2:] if sources else []
    return ".".join(word for word in words if word != "_modules")
