"""Makes FSDP gather its weights again after a swap. It keeps its copies after a forward with no backward."""

import functools
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from stepfuse.bridge.tensors import private, private_sharded, shards


def is_sharded(param: torch.Tensor) -> bool:
    """Whether FSDP may hold a gathered copy of this parameter."""
    return shards.is_distributed(param) or private_sharded.is_managed_by_fsdp1(param)


class GatheredCopies:
    """FSDP's modules round one optimizer's parameters.

    A parameter does not know its module. But only a forward pass leaves copies, so a hook meets the model in
    its next one, and is then removed.
    """

    def __init__(self) -> None:
        self._modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._met: set[int] = set()  # the ids of those modules' parameters
        self._awaited: set[int] = set()
        self._unhook: weakref.finalize[Any, Any] | None = None
        self._is_stale = False

    def watch(self, params: Iterable[torch.Tensor]) -> None:
        """Waits for the model of those parameters that are sharded."""
        if "torch.distributed.fsdp" not in sys.modules:
            return
        self._awaited = set(map(id, filter(is_sharded, params))) - self._met
        if self._awaited and self._unhook is None:
            hook = functools.partial(_before_forward, weakref.proxy(self))
            self._unhook = weakref.finalize(self, register_module_forward_pre_hook(hook).remove)

    @private.untraced
    def meet(self, model: torch.nn.Module) -> None:
        """Notes one of FSDP's modules, and those inside it."""
        if model in self._modules:
            return
        found = list(filter(_is_wrapper, model.modules()))
        self._modules.update(found)
        if self._is_stale:
            _reshard(found)
        self._met.update(map(id, model.parameters()))
        if self._awaited <= self._met and self._unhook is not None:
            self._unhook()
            self._unhook = None

    def drop(self, params: Iterable[torch.Tensor]) -> None:
        """Call it before the parameters are given other values."""
        self.watch(params)
        self._is_stale = True
        _reshard(self._modules)


def _is_wrapper(module: torch.nn.Module) -> bool:
    fsdp = torch.distributed.fsdp
    return isinstance(module, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel))


def _before_forward(copies: GatheredCopies, module: torch.nn.Module, args: Any) -> None:
    if _is_wrapper(module):
        copies.meet(module)


def _reshard(modules: Iterable[torch.nn.Module]) -> None:
    for module in modules:
        if isinstance(module, torch.distributed.fsdp.FSDPModule):
            module.reshard()
        else:
            private_sharded.reshard_fsdp1(module)
