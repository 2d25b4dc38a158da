"""`explain`: what the compiler makes of a rule."""

from typing import Any

from stepfuse.backends.llvm import jit
from stepfuse.backends.llvm.kernel import Module
from stepfuse.bridge.arrays import NUMPY
from stepfuse.compiler import printing
from stepfuse.compiler.gradient_code import GradientCode
from stepfuse.compiler.recipe import Dtypes, Recipe, recipe
from stepfuse.ir import extents
from stepfuse.ir.dtypes import FLOATS, dtype_name
from stepfuse.lang.rule import Rule, require_rule
from stepfuse.step.keywords import separate
from stepfuse.step.request import TracedGroup


def recipe_for(rule: Rule, dtype: Any, options: dict[str, Any]) -> Recipe:
    """What a parameter runs. `options` are as in `explain`."""
    require_rule(rule)
    name = dtype_name(dtype)
    if name not in FLOATS:
        raise ValueError(f"dtype={dtype!r} is not supported. Give one of {FLOATS}.")
    keywords, hypers = separate(rule, options)
    ndim = 2 if "ndim" in rule._defaults else hypers.pop("ndim", 2)
    if type(ndim) is not int or not 0 <= ndim < 64:
        raise ValueError(f"ndim={ndim!r} is not a number of axes. Give an int from 0 up.")
    group = keywords.group(rule, (), rule._complete(hypers))._replace(inputs=dict.fromkeys(rule._inputs, ()))
    trace, inputs = TracedGroup(NUMPY, group).trace(ndim), tuple((key, name) for key in rule._inputs)
    dtypes = Dtypes(name, name, "float32", inputs)
    if keywords.grad_dtype is not None:
        dtypes = dtypes._replace(grad="int8", code=GradientCode())
    return recipe(trace, keywords.storage, keywords.step_options.handling_in(group), dtypes)


def explain(rule: Rule, /, *, dtype: Any = "float32", code: bool = True, **options: Any) -> str:
    """Describes a rule's state, every stage that it runs, the bytes moved per element and the generated code.

    Args:
        rule: A built-in rule or your own.
        dtype: The parameters' type.
        code: Whether to end with the LLVM text.
        **options: Hyper-parameters, step keywords such as `master_weights=True`, and `ndim`, the parameters'
            number of axes, which is 2 by default.

    Example:
        >>> import stepfuse as sf
        >>> print(sf.explain(sf.rules.lamb).splitlines()[0])
        lamb on float32: 2 passes, 44 bytes per element
    """
    found = recipe_for(rule, dtype, options)
    stages = [stage for program in found.programs for stage in program.stages]
    passes, moved = sum(map(printing.is_pass, stages)), sum(printing.traffic(stages).values())
    count = "1 pass" if passes == 1 else f"{passes} passes"
    slots = [*found.param.slots[1:], *(slot for form in found.state.values() for slot in form.slots)]
    state = [
        f"{s.name} ({s.dtype} per {'block' if s.per_block else extents.describe(s.extent)})" for s in slots
    ]
    state += [f"{name} (shared)" for name in found.shared]
    lines = [f"{rule.__name__} on {dtype_name(dtype)}: {count}, {moved:g} bytes per element"]
    lines += [f"state: {', '.join(state) or 'none'}", *printing.describe(stages)]
    return "\n".join([*lines, "", "LLVM:", Module(found.update, jit.host()).text] if code else lines)
