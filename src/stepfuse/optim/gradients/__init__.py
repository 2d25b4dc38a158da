"""Takes gradients during backward, to apply them at once or to keep them in less memory."""

from typing import Any

from stepfuse.optim.core import graph
from stepfuse.optim.gradients.coded import Coder
from stepfuse.optim.gradients.consumer import GradientConsumer, release
from stepfuse.optim.gradients.held import Holder
from stepfuse.optim.gradients.spent import Spender


def consumer_for(optimizer: Any) -> GradientConsumer | None:
    """What takes an optimizer's gradients, if its keywords ask for that. A load may change `grad_dtype`."""
    if optimizer.in_backward:
        return optimizer._consumer or (Holder if optimizer.offload else Spender)(optimizer)
    if optimizer.grad_dtype is not None:
        return optimizer._consumer or Coder(optimizer)
    if optimizer._consumer is not None:
        release(graph.parameters(optimizer))
    return None
