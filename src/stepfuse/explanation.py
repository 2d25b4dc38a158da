"""`explain`: what the compiler makes of a rule."""

from __future__ import annotations

from typing import Any

from stepfuse.backends.llvm.job import source
from stepfuse.bridge.arrays import NUMPY
from stepfuse.lang.dtypes import FLOATS, dtype_name
from stepfuse.lang.printing import describe
from stepfuse.lang.program import Program
from stepfuse.lang.rule import Rule, require_rule
from stepfuse.lang.storage import measurement, recipe
from stepfuse.runtime.keywords import separate
from stepfuse.runtime.request import Group
from stepfuse.runtime.updater import configure


def programs(rule: Rule, dtype: Any, options: dict[str, Any]) -> tuple[list[str], Program | None, Program]:
    """A rule's state, the program that measures its gradients if one is needed, and its update."""
    require_rule(rule)
    name = dtype_name(dtype)
    if name not in FLOATS:
        raise ValueError(f"dtype={dtype!r} is not supported. Give one of {FLOATS}.")
    keywords, hypers = separate(rule, options)
    trace = configure(NUMPY, 0, Group(rule, (), rule._complete(hypers))).trace
    chosen = recipe(trace, keywords.storage, keywords.controls.treatment, (name, name, "float32"))
    slots = [*chosen.param.slots[1:], *(slot for form in chosen.state.values() for slot in form.slots)]
    state = [f"{slot.name} ({slot.dtype} per {slot.per})" for slot in slots]
    measures = keywords.controls.measures or chosen.reads_group_norm
    return state, measurement(name) if measures else None, chosen.program


def explain(rule: Rule, /, *, dtype: Any = "float32", code: bool = True, **options: Any) -> str:
    """Describes a rule's state, passes, bytes moved per element and generated code.

    Args:
        rule: A built-in rule or your own.
        dtype: The parameters' type.
        code: Whether to end with the LLVM text.
        **options: Hyper-parameters, and step keywords such as `master_weights=True`.

    Example:
        >>> import stepfuse as sf
        >>> print(sf.explain(sf.rules.lamb).splitlines()[0])
        lamb on float32: 2 passes, 44 bytes per element
    """
    state, measuring, update = programs(rule, dtype, options)
    stages = [*(measuring.passes if measuring else ()), *update.passes]
    count = "1 pass" if len(stages) == 1 else f"{len(stages)} passes"
    moved = sum(stage.bytes_per_element for stage in stages)
    lines = [f"{rule.__name__} on {dtype_name(dtype)}: {count}, {moved:g} bytes per element"]
    lines.append(f"state: {', '.join(state) or 'none'}")
    if measuring:
        lines.append(f"gradient norm: {measuring.passes[0].bytes_per_element:g} bytes; reads grad")
    lines.append(describe(update))
    return "\n".join([*lines, "", "LLVM:", source(update)] if code else lines)
