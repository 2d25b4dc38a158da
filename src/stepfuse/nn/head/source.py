"""One call of a head: its operands as they were then, for logits that are computed later or never."""

from __future__ import annotations

import functools
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from stepfuse.bridge.tensors import private, products
from stepfuse.nn.head import embedding

FUSED = "its logits are summed a chunk at a time, and computed only if they are read"
_STALE = (
    "A fused model computes its logits when they are first read, but the head's weight has been changed in "
    "place since the forward pass. Read them before the change."
)


@dataclass
class Status:
    """What a head did in its last training pass."""

    is_fused: bool = True
    note: str = FUSED
    has_run: bool = False
    has_other_terms: bool = False  # such as a z-loss, so that gradients taken in forward would be wasted
    unannounced: torch.Size | None = None  # the shape of logits that have just been computed
    has_warned: bool = False

    def tell(self, is_fused: bool, note: str) -> None:
        self.is_fused, self.note, self.has_run, self.unannounced = is_fused, note, True, None

    def announce(self, reader: str, stacklevel: int) -> None:
        """If the logits have just been computed, notes it for the report, and warns the first time."""
        if (shape := self.unannounced) is None:
            return
        self.tell(False, f"all its logits were computed, for {reader}")
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"The fused head computes all its logits, of shape {tuple(shape)}, for {reader}. "
                "The results are the same, but take more memory. docs/loss-head.md lists what needs none.",
                stacklevel=stacklevel + 1,
            )


@dataclass
class Use:
    """What the graph knows of a head's call. It outlives the call's `Source`, and holds no tensor."""

    status: Status
    is_watched: bool = False  # whether someone has asked for the gradient of the logits
    lazies: weakref.WeakValueDictionary[int, Tensor] = field(default_factory=weakref.WeakValueDictionary)


def _checksum(weight: Tensor) -> Tensor:
    """Integer sums that cover every bit of a weight, in lanes that also notice values changing places."""
    words, block = weight.detach().view(-1).view(torch.int64), (256, 61)
    whole = len(words) - len(words) % (block[0] * block[1])
    return torch.cat([words[:whole].view(-1, *block).sum(1).view(-1), words[whole:]])


class _Gate(torch.autograd.Function):
    """The one node through which all gradients leave a head. Its weight can be swapped for a copy later."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
        ctx.weight_id = id(weight)
        ctx.set_materialize_grads(False)
        hidden = hidden.clone(memory_format=torch.contiguous_format)
        outputs: Any = hidden, weight.detach(), None if bias is None else bias.clone()
        frozen = [t for t, is_wanted in zip(outputs, ctx.needs_input_grad) if not is_wanted and t is not None]
        ctx.mark_non_differentiable(*frozen)
        return outputs

    @staticmethod
    @private.untraced_once_imported
    def backward(ctx: Any, of_hidden: Any, of_weight: Any, of_bias: Any) -> tuple[Any, ...]:
        if of_weight is not None and embedding.hand_over(ctx.weight_id, of_weight):
            of_weight = None
        return of_hidden, of_weight, of_bias


class Source:
    """Holds copies of the hidden states and the bias. The weight is too large to copy at every step.

    So in training it is copied only when its gradient arrives, after which an optimizer may change it, and
    only if the logits are still alive then. A version and a checksum prove that nothing changed it earlier.
    """

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, status: Status, is_sharded: bool
    ) -> None:
        self.status, self.use = status, Use(status)
        self.hidden, self.weight, self.bias = outputs = _Gate.apply(hidden, weight, bias)
        self.is_trained = any(tensor is not None and tensor.requires_grad for tensor in outputs)
        self.count = hidden.shape[:-1].numel() * len(weight)  # of the logits
        self.packing = private.saved_tensor_hooks()
        self.has_loss = False  # whether a reduction has sent a gradient past the logits
        self._version: object = None  # of the weight, until it is copied
        self._checksum: Tensor | None = None
        can_sum = weight.is_contiguous() and weight.nbytes % 8 == weight.data_ptr() % 8 == 0
        # Without a backward pass, nothing would announce the next change. FSDP frees the weight at once.
        if not self.is_trained or is_sharded or not weight.is_leaf or not can_sum:
            self._copy_weight()
            return
        self._version, self._checksum = private.version(weight), _checksum(weight)
        if weight.requires_grad:
            hook = unserializable_hook(functools.partial(_before_update, weakref.ref(self)))
            weakref.finalize(self, weight.register_hook(hook).remove)

    def _is_unwritten(self) -> bool:
        is_whole = self.weight.untyped_storage().nbytes() >= self.weight.nbytes
        return is_whole and private.version(self.weight) == self._version

    def check(self) -> None:
        """Raises unless the weight is what it was. A write through `.data` changes no version."""
        if self._version is not None and not self._is_unwritten():
            raise RuntimeError(_STALE)
        if self._checksum is not None:
            private.assert_on_device((_checksum(self.weight) == self._checksum).all(), _STALE)

    def keep_weight(self) -> None:
        """Takes a copy. The checksum stays, since the weight may have been written to already."""
        if self._version is not None and self._is_unwritten():
            self._copy_weight()

    def _copy_weight(self) -> None:
        copy = products.empty(self.weight.shape, self.weight.dtype, self.weight.device)
        self.weight.data, self._version = copy.copy_(self.weight.data), None


def _before_update(reference: weakref.ref[Source], grad: Tensor) -> None:
    if (source := reference()) is not None:
        source.keep_weight()
