"""What `optim` imports, and the private names of torch's that it relies on."""

import inspect
import subprocess
import sys

import grimp
import torch

from stepfuse.bridge.tensors import private


def test_no_module_of_optim_or_compat_imports_itself_in_a_circle():
    graph = grimp.build_graph("stepfuse", cache_dir=None)  # it counts imports under TYPE_CHECKING too
    modules = graph.find_descendants("stepfuse.optim") | graph.find_descendants("stepfuse.compat")
    circles = [
        (module, imported)
        for module in modules
        for imported in graph.find_modules_directly_imported_by(module)
        if graph.chain_exists(imported, module)
    ]
    assert circles == []


def test_importing_the_optimizers_does_not_import_dynamo():
    code = "import sys, stepfuse.optim, stepfuse.compat; sys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_torchs_private_names_are_still_there():
    """If one is gone, stepfuse is slower, or misses a check. Update bridge/tensors/private.py."""
    from torch._dynamo.comptime import ComptimeContext, ComptimeVar
    from torch._dynamo.side_effects import SideEffects
    from torch.distributed.fsdp import _common_utils, _flat_param, _runtime_utils

    schedulers = inspect.getsource(torch.optim.lr_scheduler.LRScheduler)
    assert "_wrapped_by_lr_sched" in schedulers and "_opt_called" in schedulers
    assert private.UNSCALES_ITSELF in inspect.getsource(torch.amp.GradScaler)
    assert "_dynamo_marked_constant" in inspect.getsource(torch._dynamo.assume_constant_result)
    assert private.can_inspect_trace()
    assert "_fsdp_flattened" in inspect.getsource(_common_utils)
    assert "_unpadded_unsharded_size" in inspect.getsource(_flat_param)
    names = [
        (_runtime_utils, ["_reshard"]),
        (torch, ["_disable_dynamo", "_lazy_clone"]),
        (torch._C, ["_storage_Use_Count", "_InferenceMode"]),
        (torch.nn.utils.clip_grad, ["_clip_grads_with_norm_"]),
        (torch.Tensor, ["_version", "_nnz"]),
        (torch._dynamo.config, ["trace_autograd_ops"]),
        (ComptimeContext, ["_i_will_not_complain_if_bc_breaks_InstructionTranslator"]),
        (ComptimeVar, ["_i_will_not_complain_if_bc_breaks_VariableTracker"]),
        (SideEffects, ["store_attr", "is_modified", "__contains__", "__getitem__"]),
    ]
    assert [name for owner, wanted in names for name in wanted if not hasattr(owner, name)] == []
