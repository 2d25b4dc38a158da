"""What a step must not do inside a CUDA graph, whose replays repeat only the device's work."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from stepfuse.runtime.adapter import Adapter
from stepfuse.step.plan import Plan
from stepfuse.step.request import Step, StepOptions


def require_dense(adapter: Adapter, grads: Iterable[Any], options: StepOptions) -> None:
    """Refuses, before they wait for the device, the steps in which the host takes part."""
    if options.offload:
        raise RuntimeError(
            "offload updates on the host, so its step cannot be captured in a CUDA graph. "
            "Drop offload, or step outside the graph."
        )
    for position, grad in enumerate(grads):
        is_pair = isinstance(grad, (tuple, dict))  # `sparse_parts` would copy its indices to the host
        if is_pair or (grad is not None and adapter.sparse_parts(grad, "gradient") is not None):
            raise RuntimeError(
                f"The gradient of parameter {position} is sparse, and merging its rows waits for the device, "
                "so the step cannot be captured in a CUDA graph. Use dense gradients, or step outside it."
            )


def require_warm(plan: Plan, step: Step) -> None:
    """Refuses a step that creates state, which every replay would reset, or that asks the host to decide."""
    for binding in plan.transient:
        if binding.new_state is not None:
            raise RuntimeError(
                f"This step creates or converts the state of parameter {binding.position}, so it cannot be "
                "captured in a CUDA graph: every replay would start that state again. Take one ordinary "
                "step first, with a gradient for every parameter."
            )
    if any(binding.hook for binding in plan.transient) or (step.may_skip and plan.calls):
        raise RuntimeError(
            "This step waits for the device (it has a hashed table, or its rule has library calls and may be "
            "skipped), so it cannot be captured in a CUDA graph. Step outside the graph."
        )
