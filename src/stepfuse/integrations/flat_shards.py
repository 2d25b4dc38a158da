"""Flat shards: the vectors that FSDP1 and DeepSpeed give an optimizer in place of the model's tensors.

They are plain tensors, so the runtime would take each for a whole parameter. An element-wise update is right
all the same. This module refuses the rest.
"""

from collections.abc import Sequence
from typing import Any

import torch

from stepfuse.bridge.tensors import private_sharded, shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.compiler.recipe import Dtypes, recipe
from stepfuse.compiler.storage import Storage
from stepfuse.ir.graph import Size
from stepfuse.lang.gradients import GradientHandling
from stepfuse.step.request import Group, TracedGroup


def _memory(param: torch.Tensor) -> int:
    return param.untyped_storage().data_ptr()


def _fsdp_shards(params: Sequence[torch.Tensor]) -> dict[int, bool]:
    """The ids of FSDP1's flat parameters, each with whether other ranks hold the rest of it."""
    managed = list(filter(private_sharded.is_managed_by_fsdp1, params))
    # Without sharding, the original parameters keep their shapes, and lie together in one buffer.
    whole = {_memory(param) for param in managed if param.ndim != 1 and param.numel()}
    found = {}
    for param in managed:
        if (size := private_sharded.size_of_flat_parameter(param)) is not None:
            found[id(param)] = param.numel() != size
        elif param.ndim == 1 and shards.has_other_ranks() and _memory(param) not in whole:
            found[id(param)] = True
    return found


def _needs_tensors(group: Group, is_partial: bool) -> bool:
    """Whether the rule looks at more than one element at a time, or at the tensor's shape."""
    trace = TracedGroup(TORCH, group).trace(ndim=2)
    inputs = tuple((name, "float32") for name in group.rule._inputs)
    found = recipe(trace, Storage(), GradientHandling(), Dtypes("float32", "float32", "float32", inputs))
    reads_shape = trace.ndim is not None or any(isinstance(name, Size) for name in found.update.constants)
    # A total of elements does not care where tensors end. A total of anything else does.
    by_tensor = any(term.op != "sum" or term.depth > 1 for term in trace.totals.values() if term.depth)
    return (
        reads_shape
        or by_tensor
        or trace.has_arrays
        or bool(found.update.scratch)
        or (found.measurement is not None and is_partial)
    )


class Origin:
    """What an optimizer was given, which tells when a trainer has flattened it. It holds no tensor."""

    def __init__(self, groups: Sequence[dict[str, Any]]) -> None:
        self._ids: set[int] = set()
        self._group_count = 0
        self._has_matrix = False
        for group in groups:
            self.add(group["params"])

    def add(self, params: Sequence[torch.Tensor]) -> None:
        """Notes a new group's parameters."""
        self._ids.update(map(id, params))
        self._group_count += 1
        self._has_matrix = self._has_matrix or any(param.ndim > 1 for param in params)

    def is_flattened(self, groups: Sequence[dict[str, Any]]) -> bool:
        """Whether each group now holds one new vector or nothing, which is what DeepSpeed leaves."""
        params = (param for group in groups for param in group["params"])
        return (
            self._has_matrix
            and all(len(group["params"]) <= 1 for group in groups)
            and all(p.ndim == 1 and id(p) not in self._ids and not shards.is_distributed(p) for p in params)
        )

    def flat_shards(self, groups: Sequence[dict[str, Any]]) -> dict[int, bool]:
        """The ids of the flat parameters, each with whether some of the model's gradient lies elsewhere."""
        params = [param for group in groups for param in group["params"]]
        if not self.is_flattened(groups):
            return _fsdp_shards(params)
        # DeepSpeed steps one group at a time.
        return dict.fromkeys(map(id, params), shards.has_other_ranks() or len(params) < self._group_count)


def check(optimizer: Any) -> None:
    """Refuses what would be computed on a flat shard as if it were a whole tensor, or the whole model."""
    if not (flat := optimizer._origin.flat_shards(optimizer.param_groups)):
        return
    name, keywords = type(optimizer).__name__, optimizer._keywords
    asked = "skip_nonfinite=True" if keywords.skip_nonfinite else f"max_grad_norm={keywords.max_grad_norm}"
    needs_all = keywords.step_options.measures
    for group in optimizer._groups():
        partial = [flat[id(param)] for param in group.params if id(param) in flat]
        if not partial:
            continue
        if group.max_tensor_norm is not None or _needs_tensors(group, any(partial)):
            raise needs_whole_tensors(f"{name}, with these options,")
        if any(term.depth for term in TracedGroup(TORCH, group).trace(ndim=2).totals.values()):
            asked, needs_all = f"{name}'s sum over all parameters", True
    by_fsdp = not optimizer._origin.is_flattened(optimizer.param_groups)
    if not (needs_all and any(flat.values())) or (by_fsdp and keywords.norm_group is not None):
        return
    remedy = "Pass norm_group, the process group that FSDP shards over, or" if by_fsdp else "Drop it, and"
    raise ValueError(
        f"{asked} needs the whole gradient, but this optimizer holds a flat shard of the model. "
        f"{remedy} leave clipping and skipping to the trainer."
    )


def needs_whole_tensors(what: str) -> ValueError:
    """The error for a computation that a flat shard cannot serve."""
    return ValueError(
        f"{what} needs the model's own tensors, but FSDP1 or DeepSpeed has put flat shards in their place. "
        "Use an element-wise update, such as AdamW's, or shard with FSDP2 (fully_shard)."
    )
