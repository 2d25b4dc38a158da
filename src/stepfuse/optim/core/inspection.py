"""Shows what an optimizer holds: decoded state, master weights, and a table of both."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepfuse.bridge.tensors import shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.compiler.storage import Quantized, Storage, param_format
from stepfuse.ir.dtypes import dtype_name
from stepfuse.lang.state import STORAGE_KEYS
from stepfuse.step.request import Offload, TracedGroup
from stepfuse.step.state import ParamState

if TYPE_CHECKING:
    from stepfuse.optim.core.base import FusedOptimizer

_CODED = {"_codes": "int8", "_nibbles": "int4"}


def _in_memory(optimizer: FusedOptimizer) -> Offload | None:
    return Offload() if optimizer._keywords.offload else None


def state_of(optimizer: FusedOptimizer, param: Tensor) -> dict[str, Any]:
    """Copies of the rule's state, with low-bit state decoded to float32."""
    members = optimizer._members()
    position = next((at for at, (_, own) in enumerate(members) if own is param), None)
    if position is None:
        shown = f"of shape {tuple(param.shape)}" if isinstance(param, Tensor) else repr(param)
        raise ValueError(f"param {shown} is not in this optimizer. Give one of its parameters.")
    held = {name: v for name, v in optimizer.state.get(param, {}).items() if name not in STORAGE_KEYS}
    coded = [name.removesuffix(end) for name in held for end in _CODED if name.endswith(end)]
    coded = [name for name in coded if f"{name}_scales" in held]
    found = {}
    for name in coded:
        parts = {key: held.pop(key) for key in (name + end for end in (*_CODED, "_scales")) if key in held}
        found[name] = _decoded(optimizer, members[position][0], param, position, name, parts)
    return {**{n: v.detach().clone() if isinstance(v, Tensor) else v for n, v in held.items()}, **found}


def _decoded(
    optimizer: FusedOptimizer,
    traced: TracedGroup,
    param: Tensor,
    position: int,
    name: str,
    parts: Mapping[str, Tensor],
) -> Tensor:
    state = ParamState(TORCH, traced.group, param, position, _in_memory(optimizer), write=False)
    form = Quantized(name, "int4" if f"{name}_nibbles" in parts else "int8")
    state.buffers = {key: TORCH.describe(array, key, write=False) for key, array in parts.items()}
    return state.computed(form.load().node, "float32", {})


def masters(optimizer: FusedOptimizer) -> dict[Tensor, Tensor]:
    """The float32 value of each 16-bit parameter, which is its master if it has one."""
    found = {}
    for position, (traced, param) in enumerate(optimizer._members()):
        held = optimizer.state.get(param, {})
        if param.dtype not in (torch.bfloat16, torch.float16):
            continue
        form = param_format(dtype_name(param.dtype), Storage(master_weights=True))
        key = form.slots[1].name
        if key not in held:
            found[param] = param.detach().float()
            continue
        state = ParamState(TORCH, traced.group, param, position, _in_memory(optimizer), write=False)
        state.buffers = {key: TORCH.describe(held[key], key, write=False)}
        found[param] = state.computed(form.load().node, "float32", {})
    return found


def _storage(state: Mapping[str, Any], storage: Storage, param: Tensor) -> str:
    """How a parameter's state is kept, as it stands."""
    kinds = []
    for name, value in state.items():
        coded = [kind for end, kind in _CODED.items() if name.endswith(end)]
        is_array = isinstance(value, Tensor) and value.ndim > 0
        if coded or (is_array and name not in STORAGE_KEYS and not name.endswith("_scales")):
            kinds += coded or [dtype_name(value.dtype)]
    parts = [f"{' and '.join(dict.fromkeys(kinds))} state"] if kinds else []
    if not state:
        parts = [f"{storage.state_dtype} state, not made yet" if storage.state_dtype else "no state yet"]
    is_narrow = param.dtype in (torch.bfloat16, torch.float16)
    parts += ["masters"] if storage.master_weights and is_narrow else []
    parts += ["stochastic rounding"] if storage.stochastic_rounding and is_narrow else []
    parts += ["average"] if storage.ema else []
    return ", ".join(parts) or "no state"


class Summary(str):
    """Text that shows as it is at a prompt, too."""

    def __repr__(self) -> str:
        return str(self)


def summary(optimizer: FusedOptimizer) -> Summary:
    """A line for each parameter, and the totals. A shard counts this rank's part."""
    rows = [("parameter", "shape", "dtype", "rule", "storage", "state bytes")]
    elements = total = 0
    for position, (traced, param) in enumerate(optimizer._members()):
        group, state = traced.group, optimizer.state.get(param, {})
        size = sum(shards.local(value).nbytes for value in state.values() if isinstance(value, Tensor))
        shape = " x ".join(map(str, param.shape)) or "scalar"
        name, storage = group.name_of(param) or str(position), _storage(state, group.storage, param)
        rows.append((name, shape, dtype_name(param.dtype), group.rule.__name__, storage, f"{size:,}"))
        elements, total = elements + shards.local(param).numel(), total + size
    where = {None: "", "cpu": ", in host memory", "disk": ", on disk"}[optimizer._keywords.offload]
    each = f"{total / max(elements, 1):.2f} bytes an element{where}"
    rows.append(("total", f"{elements:,}", "", "", each, f"{total:,}"))
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows]
    return Summary("\n".join(lines))
