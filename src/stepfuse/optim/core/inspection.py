"""Shows what an optimizer holds: decoded state, a model of its masters or averages, and a table."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepfuse.bridge.tensors import private_sharded, shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.compiler.recipe import Dtypes, recipe
from stepfuse.compiler.storage import Format, Shaped, Storage, coded_formats, param_format
from stepfuse.ir.dtypes import ITEMSIZE, compute_dtype, dtype_name
from stepfuse.ir.extents import ELEMENT
from stepfuse.lang.gradients import GradientHandling
from stepfuse.lang.state import STORAGE_KEYS
from stepfuse.optim.core import graph
from stepfuse.step.request import Offload, TracedGroup
from stepfuse.step.state import ParamState, storage_for

if TYPE_CHECKING:
    from stepfuse.optim.core.base import FusedOptimizer


def _decoded(optimizer: FusedOptimizer, traced: TracedGroup, param: Tensor, form: Format) -> Tensor:
    in_memory = Offload() if optimizer._keywords.offload else None
    state = ParamState(TORCH, traced.group, param, 0, in_memory, write=False)
    return state.decoded(form, optimizer.state[param])


def _uncoded(state: Mapping[str, Any]) -> dict[str, Any]:
    """The rule's state that is held as it is."""
    coded = {slot.name for form in coded_formats(state).values() for slot in form.slots}
    return {name: value for name, value in state.items() if name not in coded and name not in STORAGE_KEYS}


def state_of(optimizer: FusedOptimizer, param: Tensor) -> dict[str, Any]:
    """Copies of the rule's state, with low-bit state decoded to float32."""
    traced = next((traced for traced, own in optimizer._members() if own is param), None)
    if traced is None:
        shown = f"of shape {tuple(param.shape)}" if isinstance(param, Tensor) else repr(param)
        raise ValueError(f"param {shown} is not in this optimizer. Give one of its parameters.")
    held = optimizer.state.get(param, {})
    found = {name: v.detach().clone() if isinstance(v, Tensor) else v for name, v in _uncoded(held).items()}
    return found | {
        name: _decoded(optimizer, traced, param, form) for name, form in coded_formats(held).items()
    }


def masters(optimizer: FusedOptimizer) -> dict[Tensor, Tensor]:
    """The float32 value of each 16-bit parameter, which is its master if it has one."""
    found = {}
    for traced, param in optimizer._members():
        if param.dtype in (torch.bfloat16, torch.float16):
            form = param_format(dtype_name(param.dtype), Storage(master_weights=True))
            has_master = form.slots[1].name in optimizer.state.get(param, {})
            found[param] = _decoded(optimizer, traced, param, form) if has_master else param.detach().float()
    return found


def _require_model(optimizer: FusedOptimizer, model: torch.nn.Module, state: dict[str, Any]) -> None:
    """Refuses a model whose live weights would pass for its average."""
    held, own = {id(param) for _, param in optimizer._members()}, dict(model.named_parameters())
    is_flat = any(map(private_sharded.is_managed_by_fsdp1, own.values()))
    if is_flat or held.isdisjoint(map(id, state.values())):
        raise ValueError(
            f"The optimizer does not hold the tensors in the state_dict() of this {type(model).__name__}, so "
            "it has nothing in their place. Give the model that it trains. Under FSDP1, call "
            "model.state_dict() inside `with optimizer.averaged():`, and copy the result there."
        )
    for name, param in () if optimizer.norm_group is None else own.items():
        if param.requires_grad and id(param) not in held:
            raise ValueError(
                f"The state of {name!r} is on another rank of norm_group. Load the whole optimizer's "
                "state_dict() into a plain optimizer, and ask that one."
            )


def model_state(
    optimizer: FusedOptimizer, model: torch.nn.Module, replacements: dict[Tensor, Tensor], keep_dtypes: bool
) -> dict[str, Any]:
    """A copy of the model's state, with other values for some parameters. Tied weights stay tied."""
    state = model.state_dict(keep_vars=True)
    _require_model(optimizer, model, state)
    copies: dict[int, Tensor] = {}
    for name, value in state.items():
        if isinstance(value, Tensor) and id(value) not in copies:
            new = replacements.get(value, value).detach()
            copies[id(value)] = new.to(value.device, value.dtype if keep_dtypes else new.dtype, copy=True)
        state[name] = copies[id(value)] if isinstance(value, Tensor) else copy.deepcopy(value)
    return state


def nonfinite(optimizer: FusedOptimizer) -> list[str | int]:
    """The name, or else the place in the groups, of each parameter whose last gradient was not finite."""
    if not (positions := optimizer._updater.nonfinite()):
        return []
    members, places = optimizer._members(), {id(p): at for at, p in enumerate(graph.parameters(optimizer))}
    found = sorted((members[position] for position in positions), key=lambda pair: places[id(pair[1])])
    return [traced.group.name_of(param) or places[id(param)] for traced, param in found]


def _forecast(traced: TracedGroup, param: Tensor) -> tuple[dict[str, Format], int]:
    """The formats that a step will give a parameter's state, and the bytes of this rank's part."""
    group, dtype = traced.group, dtype_name(param.dtype.to_real())
    part, shard = shards.local(param), shards.describe(param, "A parameter")
    storage = storage_for(group, tuple(param.shape), shard, TORCH.table(param) is not None)
    dtypes = Dtypes(dtype, dtype, compute_dtype(group.scalar_dtype or dtype))
    chosen = recipe(traced.trace_for(param, 0, {}), storage, GradientHandling(), dtypes)
    slots = [(chosen.param, slot) for slot in chosen.param.slots[1:]]
    slots += [(form, slot) for form in chosen.state.values() for slot in form.slots]
    size = len(chosen.shared) * ITEMSIZE["float64"]
    for form, slot in slots:
        count = math.prod(form.shape(slot, tuple(part.shape)))
        if isinstance(form, Shaped) and shard is not None:
            count = count * part.numel() // max(param.numel(), 1)
        size += count * ITEMSIZE[slot.dtype] * (2 if param.is_complex() and slot.extent == ELEMENT else 1)
    return chosen.state, size


def state_bytes(traced: TracedGroup, param: Tensor) -> int:
    """The bytes of state, masters and average that a member of an optimizer has once it is stepped.

    Nothing is allocated, and the parameter may be a meta or a fake tensor. A shard counts this rank's part.
    """
    return _forecast(traced, param)[1]


def _storage(dtypes: Mapping[str, str], storage: Storage, param: Tensor) -> list[str]:
    """How a parameter is kept, given the type of each array of the rule's state."""
    parts = [f"{' and '.join(sorted(set(dtypes.values())))} state"] if dtypes else []
    wider = [name for name, dtype in dtypes.items() if (storage.state_dtype, dtype) == ("int4", "int8")]
    if wider:
        parts[0] += f" (8 bits for {' and '.join(wider)})"
    is_narrow = param.dtype in (torch.bfloat16, torch.float16)
    parts += ["masters"] if storage.master_weights and is_narrow else []
    parts += ["stochastic rounding"] if storage.stochastic_rounding and is_narrow else []
    parts += ["average"] if storage.ema else []
    return parts or ["no state"]


def _described(traced: TracedGroup, param: Tensor, state: Mapping[str, Any]) -> tuple[str, int]:
    """A parameter's storage and bytes of state, as they stand or else as its first step will make them."""
    if state:
        arrays = {name: value for name, value in _uncoded(state).items() if getattr(value, "ndim", 0)}
        dtypes = {name: dtype_name(held.dtype) for name, held in (arrays | coded_formats(state)).items()}
        size = sum(shards.local(value).nbytes for value in state.values() if isinstance(value, Tensor))
        return ", ".join(_storage(dtypes, traced.group.storage, param)), size
    if isinstance(param, torch.nn.Parameter) and not param.requires_grad:
        return "frozen", 0
    forms, size = _forecast(traced, param)
    dtypes = {
        name: form.dtype
        for name, form in forms.items()
        if name not in STORAGE_KEYS and form.shape(form.slots[0], tuple(param.shape))
    }
    return ", ".join([*_storage(dtypes, traced.group.storage, param), "not made yet"]), size


class Summary(str):
    """Text that shows as it is at a prompt, too."""

    def __repr__(self) -> str:
        return str(self)


def summary(optimizer: FusedOptimizer) -> Summary:
    """A line for each parameter, and the totals. A shard counts this rank's part."""
    rows = [("parameter", "shape", "dtype", "rule", "storage", "state bytes")]
    elements = total = 0
    for position, (traced, param) in enumerate(optimizer._members()):
        group = traced.group
        storage, size = _described(traced, param, optimizer.state.get(param, {}))
        shape = " x ".join(map(str, param.shape)) or "scalar"
        name = group.name_of(param) or str(position)
        rows.append((name, shape, dtype_name(param.dtype), group.rule.__name__, storage, f"{size:,}"))
        elements, total = elements + shards.local(param).numel(), total + size
    where = {None: "", "cpu": ", in host memory", "disk": ", on disk"}[optimizer._keywords.offload]
    each = f"{total / max(elements, 1):.2f} bytes an element{where}"
    rows.append(("total", f"{elements:,}", "", "", each, f"{total:,}"))
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows]
    return Summary("\n".join(lines))
