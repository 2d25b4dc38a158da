"""`plan`: the peak memory of each recipe, and the most accurate one that fits."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from stepfuse import optim
from stepfuse.bridge.tensors import pages, products
from stepfuse.forecast.rehearsal import rehearse
from stepfuse.forecast.timeline import Timeline
from stepfuse.ir.graph import BLOCK
from stepfuse.nn import head
from stepfuse.optim.core.inspection import state_bytes

_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
# What a process holds besides its tensors. On a CPU that is the compilers, and holes in the heap, as a share
# of what the forward pass frees there. On a GPU it is the workspace of the matrix library.
_CPU_FIXED, _CPU_HOLES, _GPU_FIXED = 170e6, 0.25, 70e6
_INT8_GRADIENT = 1 + 4 / BLOCK  # bytes an element


class Estimate(NamedTuple):
    """A recipe's keywords for AdamW, and its peaks in bytes."""

    keywords: dict[str, Any]
    peak: int  # of the step as it was described
    accumulating: int  # if the step has several backward passes
    checkpointed: int  # if the repeated blocks are computed again in backward
    evaluating: int


def _size(length: float) -> str:
    """Rounded up, so that a peak never looks as if it fitted."""
    return f"{math.ceil(length / 1e7) / 100:,.2f} GB" if length >= 1e9 else f"{math.ceil(length / 1e6)} MB"


def _spelled(keywords: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in keywords.items()) or "(no keywords)"


class Forecast:
    """What `plan` returns. Print it for a table.

    Attributes:
        keywords: Those of the most accurate recipe that fits, for `sf.optim.AdamW` or `sf.prepare`. They are
            None if no recipe fits.
        peak: That recipe's peak in bytes, or the least of all if none fits.
        recipes: Every recipe, from the most accurate on, with its `keywords` and `peak`.
    """

    def __init__(self, title: str, memory: float, recipes: Sequence[Estimate], resting: float) -> None:
        self.recipes, self._title, self._memory, self._resting = list(recipes), title, memory, resting
        self._chosen = next((recipe for recipe in recipes if recipe.peak <= memory), None)
        self.keywords = None if self._chosen is None else dict(self._chosen.keywords)
        self.peak = (self._chosen or min(recipes, key=lambda recipe: recipe.peak)).peak

    def _advice(self) -> str:
        if self._chosen is not None:
            is_spent = "in_backward" in self._chosen.keywords and "offload" not in self._chosen.keywords
            caveat = " It cannot clip by the global norm, so set max_grad_norm=0." if is_spent else ""
            return f"The most accurate recipe that fits in {_size(self._memory)} is marked.{caveat}"
        remedies = [f"{_size(self.peak)} of memory"]
        if recipe := next((own for own in self.recipes if own.checkpointed <= self._memory), None):
            remedies.append(f"activation checkpointing, with {_spelled(recipe.keywords)}")
        if self._resting < self._memory:
            parts = -(-(self.peak - self._resting) // (self._memory - self._resting))
            remedies.append(f"accumulating {parts:.0f} passes, each with 1/{parts:.0f} of this batch")
        else:
            remedies.append("a smaller model, or sharding this one over several devices with FSDP2")
        return f"No recipe fits in {_size(self._memory)}. These would: " + "; or ".join(remedies) + "."

    def __repr__(self) -> str:
        lines = ["".join(name.rjust(14) for name in Estimate._fields[1:]) + "    keywords"]
        for recipe in self.recipes:
            keywords, *peaks = recipe
            mark = "  * " if recipe is self._chosen else "    "
            lines.append("".join(_size(peak).rjust(14) for peak in peaks) + mark + _spelled(keywords))
        return "\n".join([self._title, *lines, self._advice()])


def _bytes(memory: Any) -> float:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([kmgt]i?)b?|b)", str(memory).strip().lower())
    length = float(found[1]) * _UNITS[found[2] or ""] if found else memory
    if isinstance(length, bool) or not isinstance(length, Real) or not 0 < float(length) < math.inf:
        raise ValueError(f"memory={memory!r} is not a size. Give one such as '24GB' or '512MiB', or bytes.")
    return float(length)


def _candidates(is_narrow: bool, device: torch.device) -> list[dict[str, Any]]:
    """From the most accurate on. Offloading is exact but slow, so it comes last."""
    exact: dict[str, Any] = {"master_weights": True} if is_narrow else {}
    place = {"offload": "disk", "offload_dir": "."} if device.type == "cpu" else {"offload": "cpu"}
    return [
        exact,
        *([{**exact, "state_dtype": "int8"}] if is_narrow else []),
        {"state_dtype": "int8"},
        {"state_dtype": "int8", "grad_dtype": "int8"},
        {"state_dtype": "int4", "grad_dtype": "int8"},
        {"state_dtype": "int4", "in_backward": True},
        {**exact, "in_backward": True, **place},
    ]


def _state(trained: Sequence[torch.Tensor], keywords: Mapping[str, Any]) -> int:
    if "offload" in keywords:
        return 0
    twins = [torch.empty_like(param, device="meta", requires_grad=True) for param in trained]
    return sum(state_bytes(*member) for member in optim.AdamW(twins, **keywords)._members())


def _gradients(timeline: Timeline, keywords: Mapping[str, Any], itemsize: float, accumulates: bool) -> Any:
    """The gradients' bytes at each moment."""
    kept = np.full_like(timeline.arrived, timeline.arrived[-1]) if accumulates else timeline.arrived
    if "grad_dtype" in keywords:
        return timeline.arriving + kept * (_INT8_GRADIENT / itemsize)
    if "offload" in keywords or ("in_backward" in keywords and not accumulates):
        return timeline.arriving
    return timeline.arriving + kept


def _device(model: torch.nn.Module, device: Any) -> torch.device:
    if device is None and (device := next(model.parameters()).device).type == "meta":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if str(device).partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"device={device!r} cannot be forecast. Give 'cpu' or 'cuda'.")
    return torch.device(device)


def plan(
    model: torch.nn.Module, batch: Any, memory: Any = "24GB", device: Any = None, *, accumulation: int = 1
) -> Forecast:
    """Forecasts the peak memory of training a fused model with AdamW, under each recipe.

    It runs one pass on fake tensors, so no weight is allocated or changed, and the model and the batch may be
    on the meta device. The model's own checkpointing counts, and so does an autocast block round this call.

    Args:
        model: The model, in the dtype in which it will train. It should return its loss.
        batch: Its arguments for one pass: a dict of keywords, or a tuple.
        memory: What the peak must fit in, such as "24GB", "512MiB" or a number of bytes.
        device: "cpu" or "cuda". By default it is the model's, and for a meta model a GPU if there is one.
        accumulation: How many such passes make a step.

    Example:
        >>> with torch.device("meta"):
        ...     model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(60)))
        ...     batch = (torch.empty(8, 4096),)
        >>> plan(model, batch, memory="12GB").keywords
        {'state_dtype': 'int8'}
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Give a torch.nn.Module.")
    if not isinstance(batch, (Mapping, tuple, list)):
        raise TypeError(f"batch is a {type(batch).__name__}. Give a dict of keywords, or a tuple: (x,).")
    if not isinstance(accumulation, int) or accumulation < 1:
        raise ValueError(f"accumulation={accumulation!r} is not a count. Give a whole number, 1 or more.")
    params, limit = list(model.parameters()), _bytes(memory)
    if not (trained := [param for param in params if param.requires_grad]):
        raise ValueError("model has no parameter with requires_grad=True, so nothing would be trained.")
    place = _device(model, device)
    casts = (torch.get_autocast_dtype(own) for own in (place.type, "cpu") if torch.is_autocast_enabled(own))
    autocast = next(casts, None)
    try:
        rehearsal = rehearse(model, dict(batch) if isinstance(batch, Mapping) else tuple(batch), autocast)
    except RuntimeError as error:
        raise ValueError(
            f"model cannot run this batch on fake tensors ({error}). If it trains "
            "on the batch, measure one step's peak in place of a forecast."
        ) from error
    dtype = autocast or params[0].dtype
    # A CPU without 16-bit products multiplies float32 copies.
    widened = [4 * count for count in rehearsal.multiplied] if products.is_widened(dtype, place) else []
    weight, timeline = rehearsal.head, Timeline(rehearsal, bool(widened))
    in_training = in_evaluation = 0
    if weight is not None and timeline.has_lazy_head:
        sizes = (timeline.head_tokens, weight.shape[1], len(weight), autocast or weight.dtype, place)
        in_training = head.peak_bytes(*sizes, trains_weight=weight.requires_grad)
        in_evaluation = head.peak_bytes(*sizes, training=False)
    elif widened:
        in_training = in_evaluation = max(widened)

    count = sum(param.numel() for param in trained)
    itemsize = sum(param.nbytes for param in trained) / count
    fixed, holes = (_CPU_FIXED, _CPU_HOLES) if place.type == "cpu" else (_GPU_FIXED, 0.0)
    loose = holes * sum(size for size in (*timeline.passing, *widened) if size < pages.OFF_HEAP)
    fixed += sum(tensor.nbytes for tensor in (*params, *model.buffers()))

    plain, several = timeline.activations, accumulation > 1

    def recipe(keywords: dict[str, Any]) -> Estimate:
        resting = fixed + loose + _state(trained, keywords)
        evaluating = int(resting + np.max(timeline.evaluation + in_evaluation * timeline.in_head))

        def peak(activations: np.ndarray, accumulates: bool) -> int:
            spared = plain - activations  # checkpointing frees these, and so leaves holes too
            moving = activations + holes * spared + _gradients(timeline, keywords, itemsize, accumulates)
            return max(int(resting + np.max(moving + in_training * timeline.in_head)), evaluating)

        peaks = peak(plain, several), peak(plain, True), peak(timeline.checkpointed, several)
        return Estimate(keywords, *peaks, evaluating)

    is_narrow = any(param.dtype in (torch.bfloat16, torch.float16) for param in trained)
    title = f"Peak memory on {place.type} of a fused model that trains {count:,} {trained[0].dtype} weights"
    recipes = [recipe(keywords) for keywords in _candidates(is_narrow, place)]
    return Forecast(title, limit, recipes, fixed + timeline.arriving.max() + in_training)
