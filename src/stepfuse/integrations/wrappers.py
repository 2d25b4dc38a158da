"""Makes trainers' wrappers read and write the real optimizer.

Left alone, a wrapper keeps an assignment such as `wrapper.max_grad_norm = 1` to itself, and nothing clips.
There are two kinds:

- Lightning and Fabric *imitate*. They make a subclass of the optimizer's class, whose `__getattr__` reads the
  real optimizer. That subclass is given the means to write to it too.
- Accelerate and ZeRO only *hold* the optimizer, and never show themselves to it. So their classes are given
  properties for our public names, which act as plain attributes when the optimizer inside is not ours.
"""

import functools
import sys
import weakref
from typing import Any

import torch

# A holder's module, its class, its attribute for the optimizer, and whether that has all the parameters.
_HOLDERS = (
    ("accelerate.optimizer", "AcceleratedOptimizer", "optimizer", True),
    ("torch.distributed.optim", "ZeroRedundancyOptimizer", "optim", False),
)
# A holder has the first two of its own. The rest would step or clear while it is accumulating gradients.
_NOT_FORWARDED = ("state", "param_groups", "minimize", "clear_grad", "clear_gradients")


class Wrappable(torch.optim.Optimizer):
    """An optimizer that stays whole behind a wrapper. Its methods must use `vars(self._real)`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        wrapper, imitated = cls.__bases__[0], cls.__bases__[-1]
        delegates = hasattr(wrapper, "__getattr__") and not issubclass(wrapper, torch.optim.Optimizer)
        # A user's own subclass may have such a base too, but it has methods of its own.
        if delegates and issubclass(imitated, Wrappable) and not any(map(callable, vars(cls).values())):
            _forward_writes(cls, imitated)

    @property
    def _real(self) -> Any:
        """The optimizer itself, even when `self` is its imitation."""
        return self


def _forward_writes(cls: Any, imitated: type[Wrappable]) -> None:
    def real(self: Any) -> Any:
        return next((value._real for value in vars(self).values() if type(value) is imitated), self)

    def owner(self: Any, name: str) -> Any:
        """The wrapper keeps its own attributes, and methods that are patched on it, as schedulers do."""
        if name == "_strategy":  # Lightning's, which leads to its trainer
            vars(self._real)["_lightning_wrapper"] = weakref.ref(self)
        is_method = hasattr(cls, name) and not isinstance(getattr(imitated, name, None), property)
        return super(cls, self) if is_method or name in vars(self) else behind(self)

    def behind(self: Any) -> Any:
        return super(cls, self) if self._real is self else self._real

    cls._real = property(real)
    cls.__setattr__ = lambda self, name, value: owner(self, name).__setattr__(name, value)
    cls.__delattr__ = lambda self, name: owner(self, name).__delattr__(name)
    cls.__getstate__ = lambda self: behind(self).__getstate__()
    cls.__setstate__ = lambda self, state: behind(self).__setstate__(state)  # `load_state_dict` ends in it


def _leads_to_ours(optimizer: Any) -> bool:
    if not isinstance(optimizer, torch.optim.Optimizer):
        return False
    inside = (vars(optimizer).get(attribute) for _, _, attribute, _ in _HOLDERS)
    return isinstance(optimizer, Wrappable) or any(map(_leads_to_ours, inside))


def _forwarded(name: str, attribute: str) -> property:
    def read(holder: Any) -> Any:
        if _leads_to_ours(holder):
            return getattr(getattr(holder, attribute), name)
        if name not in vars(holder):
            raise AttributeError(f"{type(holder).__name__!r} object has no attribute {name!r}")
        return vars(holder)[name]

    def write(holder: Any, value: Any) -> None:
        if _leads_to_ours(holder):
            setattr(getattr(holder, attribute), name, value)
        else:
            vars(holder)[name] = value

    def delete(holder: Any) -> None:
        if name not in vars(holder):
            raise AttributeError(name)
        del vars(holder)[name]

    return property(read, write, delete)


@functools.cache
def _extend(holder: type, attribute: str, holds_all: bool, kind: type) -> None:
    for name in dir(kind):
        if name.startswith("_") or name in _NOT_FORWARDED or hasattr(holder, name):
            continue
        # A method such as `averaged` would pass off this rank's parameters as the whole model.
        if holds_all or isinstance(getattr(kind, name), property):
            setattr(holder, name, _forwarded(name, attribute))


def extend_holders(kind: type) -> None:
    """Gives the holders that have been imported the public names of an optimizer class."""
    for module, name, attribute, holds_all in _HOLDERS:
        holder = getattr(sys.modules.get(module), name, None)
        if holder is not None:
            _extend(holder, attribute, holds_all, kind)
