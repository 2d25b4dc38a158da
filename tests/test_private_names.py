"""Each private name of torch that stepfuse uses is still there, and a guard without its name is safe."""

import ast
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

from stepfuse.bridge.tensors import private

# Where torch keeps the names. A name that is reached from `torch`, as in `torch._C._x` or
# `getattr(torch._C, "_x")`, or that is imported, needs no entry: the test follows its path.
OWNERS = {
    "torch:Tensor": "_is_zerotensor _version _nnz _cdata _neg_view _make_wrapper_subclass",
    "torch.nn:Parameter": "_post_accumulate_grad_hooks",
    "torch.amp:GradScaler": "_step_supports_amp_scaling",
    "torch.optim.lr_scheduler": "_wrapped_by_lr_sched _opt_called",
    "torch.nn:Module": "_replicate_for_data_parallel _forward_hooks _backward_hooks _backward_pre_hooks",
    "torch.nn.modules.module": "_global_forward_hooks _global_backward_hooks _global_backward_pre_hooks",
    "torch.nn.modules:Module": "_compiled_call_impl _call_impl _forward_pre_hooks _modules",
    "torch._dynamo.eval_frame:OptimizedModule": "_orig_mod",
    "torch._higher_order_ops.wrap": "_checkpoint_context_fn",
    "torch:ops.aten.add.Tensor": "_schema",
    "torch:_C._functorch": "is_functorch_wrapped_tensor is_legacy_batchedtensor",
    "torch:_C._dynamo.eval_frame": "get_eval_frame_callback",
    "torch._dynamo.decorators": "_dynamo_marked_constant",
    "torch._dynamo.comptime:ComptimeContext": "_i_will_not_complain_if_bc_breaks_InstructionTranslator",
    "torch._dynamo.comptime:ComptimeVar": "_i_will_not_complain_if_bc_breaks_VariableTracker",
    "torch._dynamo.side_effects:SideEffects": "store_attr is_modified __contains__ __getitem__",
    "torch.distributed.tensor:DTensor": "_local_tensor",
    "torch.distributed.fsdp._common_utils": "_fsdp_flattened _is_root _handle",
    "torch.distributed.fsdp._fully_shard._fully_shard": "_is_fsdp_managed_module",
    "torch._dynamo.symbolic_convert": "current_tx one_graph error_on_graph_break",
    "torch.distributed.fsdp._flat_param": "_unpadded_unsharded_size",
}
LISTED = [(owner, name) for owner, names in OWNERS.items() for name in names.split()]
SOURCES = sorted(Path(private.__file__).parent.glob("private*.py"))
NODES = [node for path in SOURCES for node in ast.walk(ast.parse(path.read_text()))]


def path_of(node):
    """The dotted name that `a.b` or `getattr(a, "b")` reads, or None."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, name) | ast.Call(
            ast.Name("getattr" | "hasattr"), [owner, ast.Constant(name), *_]
        ):
            return path_of(owner) and f"{path_of(owner)}.{name}"
    return None


def paths():
    found = {path_of(node) or "" for node in NODES}
    for node in NODES:
        if isinstance(node, ast.ImportFrom):
            found |= {f"{node.module}.{alias.name}" for alias in node.names}
    return sorted(path for path in found if path.startswith("torch."))


def exists(path):
    value, parts = importlib.import_module("torch"), path.split(".")
    for index, part in enumerate(parts[1:], 2):
        try:
            value = (
                getattr(value, part)
                if hasattr(value, part)
                else importlib.import_module(".".join(parts[:index]))
            )
        except ImportError:
            return False
    return True


def test_every_path_into_torch_leads_somewhere():
    assert "torch._C._len_torch_dispatch_stack" in paths()
    assert not exists("torch._C._no_such_name")
    declared = (Path(importlib.import_module("torch").__file__).parent / "_C" / "__init__.pyi").read_text()
    missing = [path for path in paths() if not exists(path)]
    # A build without CUDA only declares the functions for it.
    assert [path for path in missing if f"def {path.removeprefix('torch._C.')}(" not in declared] == []


@pytest.mark.parametrize(("owner", "name"), LISTED)
def test_a_listed_name_is_still_there(owner, name):
    """An attribute of instances is looked for in the source of the code that sets it."""
    found = pkgutil.resolve_name(owner)
    assert hasattr(found, name) or re.search(rf"\b{name}\b", inspect.getsource(found))


def test_no_private_name_goes_unchecked():
    """If this fails, add the name to `OWNERS`."""
    words = {node.attr for node in NODES if isinstance(node, ast.Attribute) and path_of(node.value) != "self"}
    words |= {node.value for node in NODES if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    used = {word for word in words if re.fullmatch(r"_[A-Za-z]\w*", word)} - {"_global"}
    checked = {name for _, name in LISTED} | {part for path in paths() for part in path.split(".")}
    assert used - checked == set()


WITHOUT_NAMES = """
import torch

gone = [
    (torch, "_is_functional_tensor"),
    (torch._C._functorch, "is_functorch_wrapped_tensor"),
    (torch._C._functorch, "is_legacy_batchedtensor"),
    (torch._C, "_len_torch_dispatch_stack"),
    (torch._C, "_are_functorch_transforms_active"),
]
kept = [getattr(*place) for place in gone]
for place in gone:
    delattr(*place)
from stepfuse.bridge.tensors import private
for place, value in zip(gone, kept):  # torch itself still needs them
    setattr(*place, value)

assert private.has_dispatch_mode() and private.has_transform()
assert private.is_plain(torch.ones(3)) and private.is_plain(torch.ones(0))
answers = []
for transform in (torch.vmap, torch.func.grad, torch.func.functionalize):
    transform(lambda x: answers.append(private.is_plain(x)) or x.sum())(torch.ones(3))
assert answers == [False] * 3, answers
"""


def test_a_guard_without_its_name_leaves_the_work_to_torch():
    subprocess.run([sys.executable, "-c", WITHOUT_NAMES], check=True)
