"""Takes gradients during backward, to apply them at once or to keep them in less memory."""

from stepfuse.optim.gradients.coded import Coder
from stepfuse.optim.gradients.consumer import GradientConsumer
from stepfuse.optim.gradients.held import Holder
from stepfuse.optim.gradients.spent import Spender
from stepfuse.step.keywords import Keywords


def consumer_for(keywords: Keywords) -> type[GradientConsumer] | None:
    """What takes an optimizer's gradients, if its keywords ask for that."""
    if keywords.in_backward:
        return Holder if keywords.offload else Spender
    return None if keywords.grad_dtype is None else Coder
