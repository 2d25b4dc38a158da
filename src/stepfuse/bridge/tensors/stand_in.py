"""The tensor that stays in `.grad` when an optimizer has taken the gradient.

It has no memory of its own. Every operator on it comes here, so whoever reads or writes a gradient gets the
right answer or an error, and we need not know who they are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from stepfuse.bridge.tensors import private, shards

_SCALINGS = ("mul_", "div_", "_foreach_mul_", "_foreach_div_", "_amp_foreach_non_finite_check_and_unscale_")
_NORMS = ("linalg_vector_norm", "linalg__powsum", "_foreach_norm", "_foreach_powsum")
_DEVICE = torch.ops.prim.device.default
_COPIES = ("copy_", "_foreach_copy_")


class Gradient:
    """What a stand-in stands for. Subclasses keep it in less memory, and are asked only while they do.

    Attributes:
        plain: The gradient while it is an ordinary tensor, or else None.
        consumer: What took it from `param`.
        is_lent: Whether its memory has been handed out since autograd last wrote it. Then it stays ordinary.
    """

    def __init__(self, plain: Tensor, consumer: Any = None, param: Any = None) -> None:
        self.plain: Tensor | None = plain
        self.consumer, self.is_lent = consumer, False
        self.shape, self.strides = plain.shape, plain.stride()
        self.dtype, self.device = plain.dtype, plain.device

    def blank(self) -> Tensor:
        """An uninitialized tensor with the gradient's layout."""
        with private.outside_inference_mode():  # it may outlive the caller's mode
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def values(self) -> Tensor:
        """The gradient as a tensor to read, which may be a copy."""
        return self.read() if self.plain is None else self.plain

    def ordinary(self) -> Tensor:
        """Makes the gradient an ordinary tensor again, so that a write through a view of it counts."""
        if self.plain is None:
            self.become(self.read())
        self.is_lent = True
        return self.values()

    def become(self, plain: Tensor) -> None:
        """Gives up what is kept, for an ordinary tensor."""
        self.plain = plain

    def wait(self) -> None:
        """Notes that the gradient has joined a bucket."""
        self.is_lent = False

    def read(self) -> Tensor:
        """A copy of the values."""
        raise NotImplementedError

    def write(self, values: Tensor, is_exact: bool) -> None:
        """Takes back a copy that an operator has changed, or with `is_exact` has overwritten."""
        self.become(values)

    def add(self, other: Tensor) -> None:
        """Adds a dense tensor of the same shape, type and device, as autograd does."""
        raise NotImplementedError

    def zero(self) -> None:
        raise NotImplementedError

    def norm(self) -> Tensor | None:
        """A number whose size is the 2-norm, if one is kept."""
        return None

    def factors(self, numbers: list[Any]) -> Tensor | None:
        """The tensor to multiply or divide by some numbers in the gradient's place, if there is one."""
        return None


def _on_ordinary(name: str) -> Any:
    """A stand-in's method, which first makes the gradient an ordinary tensor."""
    return lambda self, *args, **kwargs: getattr(self.gradient.ordinary(), name)(*args, **kwargs)


class StandIn(Tensor):
    """A gradient's shape, type and device. Its aliases, such as `.data`, share its `gradient`."""

    gradient: Gradient
    is_sealed: bool

    @staticmethod
    def __new__(cls, gradient: Gradient, is_sealed: bool = True) -> StandIn:
        # To torch a sealed one is a meta tensor whose device we answer for. So `other.data = grad`, which no
        # operator sees, is refused. Each such answer takes microseconds.
        place = {"device": "meta" if is_sealed else gradient.device, "dispatch_device": is_sealed}
        layout = {"strides": gradient.strides, "dtype": gradient.dtype, "storage_size": 0}
        self = private.hollow_tensor(cls, gradient.shape, **layout, **place)
        self.gradient, self.is_sealed = gradient, is_sealed
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return args[0].gradient.device if op is _DEVICE else _dispatch(op, args, kwargs or {})

    # What follows reaches a tensor's memory through no operator.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        gradient = value.gradient if isinstance(value, StandIn) else Gradient(value.detach())
        Tensor.data.__set__(self, StandIn(gradient, self.is_sealed))  # type: ignore[attr-defined]
        self.gradient = gradient

    numpy, __dlpack__, data_ptr = map(_on_ordinary, ("numpy", "__dlpack__", "data_ptr"))
    apply_, map_, map2_, share_memory_ = map(_on_ordinary, ("apply_", "map_", "map2_", "share_memory_"))

    def new(self, *args: Any, **options: Any) -> Any:
        return torch.empty(0, dtype=self.dtype, device=self.device).new(*args, **options)

    def new_tensor(self, *args: Any, **options: Any) -> Any:
        return self.new().new_tensor(*args, **options)

    def tolist(self) -> Any:
        return self.gradient.values().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.gradient.values().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.gradient.values())


def gradients_of(grads: Iterable[Any]) -> list[Any]:
    """What each `.grad`, or this rank's part of it, stands for. None for one that is no stand-in."""
    parts = [grad if isinstance(grad, StandIn) else shards.local(grad) for grad in grads]
    return [part.gradient if isinstance(part, StandIn) else None for part in parts]


def _is_kept(value: Any) -> bool:
    return isinstance(value, StandIn) and value.gradient.plain is None


def _is_number(value: Any) -> bool:
    return not isinstance(value, (Tensor, list)) or (type(value) is Tensor and value.ndim == 0)


def _can_add(tensor: Tensor, other: Any) -> bool:
    if not isinstance(other, Tensor) or not private.is_plain(other) or other.is_neg() or other.is_conj():
        return False
    return (other.shape, other.dtype, other.device) == (tensor.shape, tensor.dtype, tensor.device)


def _as_norm(
    tensor: Any, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor | None:
    """One element that has the same norm as the gradient."""
    if isinstance(dim, torch.dtype):  # the operators on lists have no `dim`
        dim, dtype = None, dim
    norm = tensor.gradient.norm() if order == 2 and (not dim or len(dim) == tensor.ndim) else None
    return None if norm is None else norm.to(tensor.device, dtype or tensor.dtype).view([1] * tensor.ndim)


def _substituted(first: Any, substitute: Callable[[Any], Tensor | None]) -> Any:
    """A tensor, or a list of them, with a substitute for each kept gradient that has one."""
    if isinstance(first, list):
        return [_substituted(tensor, substitute) for tensor in first]
    found = substitute(first) if _is_kept(first) else None
    return first if found is None else found


@private.untraced_once_imported
def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator, without bringing the gradient back wherever that can be spared."""
    name, first, rest = op.overloadpacket.__name__, args[0], args[1:]
    if name in ("detach", "alias") or (name == "view" and rest[0] == list(first.shape)):
        return type(first)(first.gradient)
    if name == "add_" and _is_kept(first) and kwargs.get("alpha", 1) == 1 and _can_add(first, rest[0]):
        first.gradient.add(rest[0].detach())
        return first
    if name == "zero_" and _is_kept(first):
        first.gradient.zero()
        return first
    if name == "_foreach_zero_":
        for tensor in first:
            tensor.zero_()
        return None
    if name in _SCALINGS and not kwargs and all(map(_is_number, rest)):
        first = _substituted(first, lambda tensor: tensor.gradient.factors(rest))
    elif name in _NORMS and "out" not in kwargs:
        first = _substituted(first, lambda tensor: _as_norm(tensor, *rest, **kwargs))
    if name.startswith(("_foreach_", "_amp_foreach_")) and any(map(_is_kept, first)):
        return _one_at_a_time(op, (first, *rest), kwargs)
    result = _on_values(op, (first, *rest), kwargs)
    return args[0] if name.endswith("_") and isinstance(result, Tensor) else result


def _one_at_a_time(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator on lists so that it never brings back all the gradients at once."""
    if any(isinstance(arg, Tensor) and arg.numel() > 1 for arg in args):  # it has a number for each tensor
        return _on_values(op, args, kwargs)
    results: list[Tensor] = []
    for index in range(len(args[0])):
        own = [[arg[index]] if isinstance(arg, list) else arg for arg in args]
        results += _on_values(op, own, kwargs) or ()
    return results or None


def _on_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs any operator. Its schema says which arguments it reads, writes and makes views of."""
    if torch.Tag.inplace_view in op.tags and isinstance(args[0], StandIn):
        raise RuntimeError(f"{op} cannot change the layout of a taken gradient. Assign to `.grad` instead.")
    aliases, written = private.aliases(op), []

    def unwrapped(value: Any, alias: Any) -> Any:
        if isinstance(value, list):
            return [unwrapped(item, alias) for item in value]
        if not isinstance(value, StandIn):
            return value
        # A collective's schema hides its writes, and they may come after it returns.
        if op.namespace != "aten" or (alias is not None and not alias.is_write):
            return value.gradient.ordinary()
        values = value.gradient.values()
        if alias is not None and _is_kept(value):
            written.append((value.gradient, values))
        return values

    named = {name: unwrapped(value, aliases[name]) for name, value in kwargs.items()}
    result = op(*map(unwrapped, args, aliases.values()), **named)
    for gradient, values in written:
        gradient.write(values, is_exact=op.overloadpacket.__name__ in _COPIES)
    return result
