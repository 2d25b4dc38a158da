"""`fuse` and `unfuse`."""

from torch import nn

from stepfuse import stored_names
from stepfuse.integrations import trl
from stepfuse.nn import head
from stepfuse.nn.fusion import block
from stepfuse.nn.fusion.report import Report


def fuse(model: nn.Module) -> Report:
    """Makes a model train faster and in less memory, in place, and returns a printable report.

    Each block is captured when it first runs, and the work between its matrix products becomes a few kernels.
    The loss head never holds the logits. Parameters, their names, hooks and checkpoints do not change.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.RMSNorm(256), torch.nn.Dropout(0.1), torch.nn.Flatten(0))
        >>> report = fuse(model)
        >>> model(torch.randn(256, 256)).sum().backward()
        >>> [entry.kind for entry in report.fused]
        ['RMSNorm', 'Dropout']
    """
    unfuse(model)
    head.install(model)
    trl.follow(model)
    captures, heads = block.Captures(), head.managed(model)
    block.place(model, captures, heads)
    # A trainer may call the model's `forward`, or its parts, and never the model itself.
    for child in () if block.block_of(model) is None else model.children():
        block.place(child, captures, heads)
    return Report(model)


def unfuse(model: nn.Module) -> None:
    """Undoes `fuse`, in place."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Give a torch.nn.Module.")
    head.remove(model)
    trl.follow(model)
    for module in model.modules():
        stored_names.forget_fusing(module)
        block.remove(module)
