"""What a step must not do inside a CUDA graph, whose replays repeat only the device's work."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.binding import Binding
from stepfuse.runtime.request import Controls


def require_dense(adapter: Adapter, grads: Iterable[Any], controls: Controls) -> None:
    """Refuses, before they wait for the device, the steps in which the host takes part."""
    if controls.offload:
        raise RuntimeError(
            "offload='cpu' updates on the host, so its step cannot be captured in a CUDA graph. "
            "Drop offload, or step outside the graph."
        )
    for position, grad in enumerate(grads):
        is_pair = isinstance(grad, (tuple, dict))  # `sparse_parts` would copy its indices to the host
        if is_pair or (grad is not None and adapter.sparse_parts(grad, "gradient") is not None):
            raise RuntimeError(
                f"The gradient of parameter {position} is sparse, and merging its rows waits for the device, "
                "so the step cannot be captured in a CUDA graph. Use dense gradients, or step outside it."
            )


def require_warm(bindings: Iterable[Binding], controls: Controls) -> None:
    """Refuses a step that creates state, which every replay would reset, or that asks the host to decide."""
    for binding in bindings:
        if binding.state_changed:
            raise RuntimeError(
                f"This step creates or converts the state of parameter {binding.position}, so it cannot be "
                "captured in a CUDA graph: every replay would start that state again. Take one ordinary "
                "step first, with a gradient for every parameter."
            )
        grows = binding.state is not None and binding.state.generations is not None
        if grows or (binding.needs_host_decision and controls.treatment.skip):
            raise RuntimeError(
                f"The update of parameter {binding.position} waits for the device (it is a hashed table, or "
                "its rule has matrix operations and may be skipped), so it cannot be captured in a CUDA "
                "graph. Step it outside the graph."
            )
